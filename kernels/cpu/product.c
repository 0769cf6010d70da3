/* A product on one thread, by the method that suits the processor. */
#include "kernels/cpu/product.h"

#include "base/progress.h"
#include "kernels/cpu/small_product.h"
#include "kernels/cpu/vector.h"

Instructions instructions;

void products_open(void) {
    static bool opened;
    if (opened) return;
    opened = true;
    blas_open();
    instructions.avx512 = has_avx512();
    instructions.bf16 = onednn_has_bf16_instructions();
}

typedef struct {
    Multiply *multiply;
    int64_t depth; /* terms of a sum in one call; few where the factors are copied, so that the copies stay in cache */
} Method;

static Method method_for(Type type) {
    if (type == TYPE_BF16 && instructions.bf16) return (Method){onednn_multiply, 4096};
    if (instructions.avx512) return (Method){packed_multiply, 128};
    return (Method){blas_multiply, type == TYPE_BF16 ? 384 : 4096};
}

void multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    Method method = method_for(a.type);
    int64_t depth = depth_of(form, a), step = even_part(depth, method.depth);
    if (depth == 0 && !accumulate)
        for (int64_t r = 0; r < c.rows; r++) set_to(row_of(c, r), 0, c.columns);
    int64_t mark = scratch_mark();
    for (int64_t first = 0; first < depth; first += step) {
        int64_t n = min64(step, depth - first);
        Matrix left = form == AT_B ? part_of(a, first, n, 0, c.rows) : part_of(a, 0, c.rows, first, n);
        Matrix right = form == A_BT ? part_of(b, 0, c.columns, first, n) : part_of(b, first, n, 0, c.columns);
        method.multiply(c, form, left, right, scale, accumulate || first > 0);
        scratch_release(mark);
        progress_tick();
    }
}

/* A block of b is copied, widened and transposed in one pass, and stays in the first cache while all of a goes by.
 * That is about a quarter faster than OpenBLAS, which packs both factors and cannot widen as it does so. */
void packed_multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    enum { COLUMNS = 4 * STRIP };
    a = form == AT_B ? transposed_matrix(a) : copied_matrix(a); /* long strides would clash in the cache */
    int64_t mark = scratch_mark();
    for (int64_t first = 0; first < c.columns; first += COLUMNS) {
        int64_t n = min64(COLUMNS, c.columns - first);
        Matrix block = form == A_BT ? transposed_matrix(part_of(b, first, n, 0, b.columns))
                                    : copied_matrix(part_of(b, 0, b.rows, first, n));
        Matrix result = part_of(c, 0, c.rows, first, n);
        Matrix strips = n % STRIP ? copied_matrix(result) : result;
        small_product(strips, A_B, a, block, scale, accumulate);
        if (n % STRIP) store_matrix(result, strips);
        scratch_release(mark);
    }
}
