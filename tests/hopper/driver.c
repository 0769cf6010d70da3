/* The calls of NVIDIA's driver that cuDNN makes while it builds a plan. They accept any kernel, and run none. */

static char object; /* stands for every library and kernel */

static int give(void **handle) {
    *handle = &object;
    return 0;
}

int cuLibraryLoadData(void **library) { return give(library); }
int cuLibraryGetKernel(void **kernel) { return give(kernel); }
int cuKernelGetFunction(void **function) { return give(function); }
int cuLibraryUnload(void) { return 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuFuncSetAttribute(void) { return 0; }

int cuKernelGetAttribute(int *value) {
    *value = 0;
    return 0;
}
