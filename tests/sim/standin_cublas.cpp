/* The stand-in for cuBLASLt, over BLAS. It knows only what lockstep uses, and holds a caller to all that it promised.
 */
#include <cblas.h>
#include <cublasLt.h>
#include <set>
#include <vector>

#include "tests/sim/standins.h"

extern "C" {
#include "base/number.h"
#include "base/progress.h"
}

namespace {

constexpr cublasStatus_t OK = CUBLAS_STATUS_SUCCESS, INVALID = CUBLAS_STATUS_INVALID_VALUE,
                         UNSUPPORTED = CUBLAS_STATUS_NOT_SUPPORTED;

struct Layout {
    cudaDataType type;
    int64_t rows, columns, ld; /* column-major */
    size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
    size_t bytes() const { return ((columns - 1) * ld + rows) * element_bytes(); }
};

/* A grouped layout is made by the library, and its arrays are on the device. */
struct GroupedLayout {
    cudaDataType type;
    int groups;
    const int32_t *rows, *columns, *ld;
    Layout of(int g) const { return {type, rows[g], columns[g], ld[g]}; }
};

auto &grouped_layouts = *new std::set<const void *>;
const GroupedLayout *as_grouped(cublasLtMatrixLayout_t layout) {
    return grouped_layouts.count(layout) ? (const GroupedLayout *)layout : nullptr;
}

struct Operation {
    int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void *bias = nullptr;
    int32_t sms = 0, pointer_mode = CUBLASLT_POINTER_MODE_HOST;
};

/* The algorithm that the heuristic returns is a copy of this: one that needs all that it was allowed. */
struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignment[4] = {256, 256, 256, 256};
    int64_t averages[3] = {}; /* of a grouped product's sizes */

    int32_t splits() const { return reductions ? 2 : 1; } /* of the depth */
};

template <typename Ours, typename Opaque> Ours read(const Opaque *opaque) {
    static_assert(sizeof(Ours) <= sizeof(Opaque));
    Ours ours;
    memcpy((void *)&ours, opaque, sizeof ours);
    return ours;
}

template <typename Ours> cublasStatus_t write(void *opaque, const Ours &ours) {
    memcpy(opaque, &ours, sizeof ours);
    return OK;
}

template <typename Field> bool assign(Field *field, const void *value, size_t bytes) {
    if (bytes == sizeof *field) memcpy(field, value, bytes);
    return bytes == sizeof *field;
}

cublasStatus_t check_problem(const Operation &op, const Layout &a, const Layout &b, const Layout &d) {
    for (const Layout &m : {a, b, d})
        if (m.rows < 1 || m.columns < 1 || m.ld < m.rows || m.ld > INT32_MAX || m.columns > INT32_MAX) return INVALID;
    bool ta = op.transpose_a == CUBLAS_OP_T, tb = op.transpose_b == CUBLAS_OP_T;
    if ((ta ? a.columns : a.rows) != d.rows || (tb ? b.rows : b.columns) != d.columns ||
        (ta ? a.rows : a.columns) != (tb ? b.columns : b.rows))
        return INVALID;
    if (a.type != b.type || (d.type != a.type && d.type != CUDA_R_32F)) return UNSUPPORTED;
    if (op.epilogue == CUBLASLT_EPILOGUE_DEFAULT) return OK;
    /* Few of the real kernels fuse a bias, so a caller must be ready for there to be none. */
    bool regular = d.rows % 8 == 0 && a.ld % 8 == 0 && d.columns > 1;
    return op.epilogue == CUBLASLT_EPILOGUE_BIAS && op.bias && regular ? OK : UNSUPPORTED;
}

float load(const void *data, cudaDataType type, int64_t i) {
    return type == CUDA_R_32F ? ((const float *)data)[i] : bf16_to_float(((const uint16_t *)data)[i]);
}

std::vector<float> widened(const void *data, const Layout &m) {
    std::vector<float> values(m.rows * m.columns);
    for (int64_t c = 0; c < m.columns; c++)
        for (int64_t r = 0; r < m.rows; r++) values[c * m.rows + r] = load(data, m.type, c * m.ld + r);
    return values;
}

struct Product {
    Operation op;
    Layout a, b, d;
    const void *a_data, *b_data;
    void *d_data;
    float alpha, beta;

    void run() const {
        bool ta = op.transpose_a == CUBLAS_OP_T, tb = op.transpose_b == CUBLAS_OP_T;
        std::vector<float> sums(d.rows * d.columns);
        cblas_sgemm(CblasColMajor, ta ? CblasTrans : CblasNoTrans, tb ? CblasTrans : CblasNoTrans, d.rows, d.columns,
                    ta ? a.rows : a.columns, 1, widened(a_data, a).data(), a.rows, widened(b_data, b).data(), b.rows, 0,
                    sums.data(), d.rows);
        for (int64_t c = 0; c < d.columns; c++)
            for (int64_t r = 0; r < d.rows; r++) finish(r, c * d.ld + r, alpha * sums[c * d.rows + r]);
        progress_tick();
    }

    void finish(int64_t row, int64_t at, float value) const {
        if (beta != 0) value += beta * load(d_data, d.type, at);
        if (op.epilogue == CUBLASLT_EPILOGUE_BIAS) value += load(op.bias, d.type, row);
        if (d.type == CUDA_R_32F)
            ((float *)d_data)[at] = value;
        else
            ((uint16_t *)d_data)[at] = float_to_bf16(value);
    }
};

void require(const char *name, const void *data, size_t bytes, size_t alignment) {
    if (!sim::reachable(data, bytes)) sim::refuse("cuBLASLt's %s leaves device and pinned memory", name);
    if ((uintptr_t)data % alignment) sim::refuse("cuBLASLt's %s is not aligned to %zu bytes", name, alignment);
}

void require_operands(const Product &p, const Preference &needs) {
    require("A", p.a_data, p.a.bytes(), needs.alignment[0]);
    require("B", p.b_data, p.b.bytes(), needs.alignment[1]);
    require("C", p.d_data, p.d.bytes(), needs.alignment[2]);
    require("D", p.d_data, p.d.bytes(), needs.alignment[3]);
    if (p.op.bias) require("bias", p.op.bias, p.d.rows * p.d.element_bytes(), 16);
    if (p.d_data == p.a_data || p.d_data == p.b_data) sim::refuse("cuBLASLt's output is one of its factors");
}

struct GroupedProduct {
    Operation op;
    Preference needs;
    GroupedLayout a, b, d;
    void *const *a_data, *const *b_data, *const *d_data;
    const float *alpha, *beta;
    bool spoilt;

    void run() const {
        for (int g = 0; g < d.groups; g++) {
            Product p = {op, a.of(g), b.of(g), d.of(g), a_data[g], b_data[g], d_data[g], *alpha, *beta};
            if (p.a.rows == 0 || p.a.columns == 0) sim::refuse("a group has a depth of 0, which cuBLASLt gets wrong");
            if (p.d.columns == 0 && (op.transpose_b == CUBLAS_OP_T ? p.b.rows : p.b.columns) == 0) continue;
            if (check_problem(op, p.a, p.b, p.d)) sim::refuse("the sizes of group %d do not make a product", g);
            require_operands(p, needs);
            p.run();
            if (spoilt) p.finish(0, 0, 1000);
        }
    }
};

cublasStatus_t queue_grouped(GroupedProduct p, cudaStream_t stream) {
    if (p.op.pointer_mode != CUBLASLT_POINTER_MODE_DEVICE || sim::fault_due("refused_call")) return UNSUPPORTED;
    for (void *const *pointers : {p.a_data, p.b_data, p.d_data})
        require("array of pointers", pointers, p.d.groups * sizeof(void *), 16);
    for (const float *factor : {p.alpha, p.beta}) require("factor", factor, sizeof(float), sizeof(float));
    p.spoilt = sim::fault_due("wrong_result");
    sim::count("grouped_products");
    sim::enqueue(stream, [p] {
        p.run();
        return sim::Outcome::done;
    });
    return OK;
}

} // namespace

size_t cublasLtGetVersion() { return sim::setting("LOCKSTEP_SIM_CUBLAS", 131100); }

extern "C" cublasStatus_t cublasLtGroupedMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                                            int groups, const void *rows, const void *columns,
                                                            const void *ld) {
    for (const void *array : {rows, columns, ld}) require("array of sizes", array, groups * sizeof(int32_t), 16);
    *layout = (cublasLtMatrixLayout_t) new GroupedLayout{type, groups, (const int32_t *)rows, (const int32_t *)columns,
                                                         (const int32_t *)ld};
    grouped_layouts.insert(*layout);
    return OK;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    delete as_grouped(layout);
    return grouped_layouts.erase(layout) ? OK : INVALID;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    static char context;
    *handle = (cublasLtHandle_t)&context;
    openblas_set_num_threads(1);
    return OK;
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status == UNSUPPORTED ? "the requested functionality is not supported" : "an invalid value was passed";
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t, cudaDataType type,
                                                 uint64_t rows, uint64_t columns, int64_t ld) {
    if (type != CUDA_R_32F && type != CUDA_R_16BF) return UNSUPPORTED;
    return write(layout, Layout{type, (int64_t)rows, (int64_t)columns, ld});
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation, size_t, cublasComputeType_t compute,
                                               cudaDataType_t scale) {
    return compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F ? write(operation, Operation{}) : UNSUPPORTED;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t bytes) {
    auto op = read<Operation>(operation);
    bool known = (attribute == CUBLASLT_MATMUL_DESC_TRANSA && assign(&op.transpose_a, value, bytes)) ||
                 (attribute == CUBLASLT_MATMUL_DESC_TRANSB && assign(&op.transpose_b, value, bytes)) ||
                 (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE && assign(&op.epilogue, value, bytes)) ||
                 (attribute == CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET && assign(&op.sms, value, bytes)) ||
                 (attribute == CUBLASLT_MATMUL_DESC_POINTER_MODE && assign(&op.pointer_mode, value, bytes)) ||
                 (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER && assign(&op.bias, value, bytes));
    return known ? write(operation, op) : INVALID;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    *preference = new cublasLtMatmulPreferenceOpaque_t;
    return write(*preference, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    delete preference;
    return OK;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void *value,
                                                    size_t bytes) {
    auto p = read<Preference>(preference);
    unsigned matrix = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, average = attribute - 13;
    bool known = (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES && assign(&p.workspace_bytes, value, bytes)) ||
                 (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK && assign(&p.reductions, value, bytes)) ||
                 (average < 3 && assign(&p.averages[average], value, bytes)) ||
                 (matrix < 4 && assign(&p.alignment[matrix], value, bytes));
    return known ? write(preference, p) : INVALID;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
    *found = 0;
    if (!handle || wanted < 1) return INVALID;
    auto allowed = read<Preference>(preference);
    if (allowed.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
        sim::refuse("cuBLASLt was allowed to add a split sum in the output's type");
    if (as_grouped(d) && sim::fault_due("refused_plan")) return UNSUPPORTED;
    cublasStatus_t status =
        as_grouped(d) ? OK
                      : check_problem(read<Operation>(operation), read<Layout>(a), read<Layout>(b), read<Layout>(d));
    if (status) return status;
    *found = 1;
    results[0] = {};
    results[0].workspaceSize = allowed.workspace_bytes;
    return write(&results[0].algo, allowed);
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute, void *value,
                                                    size_t bytes, size_t *written) {
    if (attribute != CUBLASLT_ALGO_CONFIG_SPLITK_NUM || bytes != sizeof(int32_t)) return INVALID;
    *written = bytes;
    return write(value, read<Preference>(algorithm).splits());
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    if (!handle || !algorithm || c != d || c_layout != d_layout) return INVALID;
    auto op = read<Operation>(operation);
    auto needs = read<Preference>(algorithm);
    if (workspace_bytes < needs.workspace_bytes || op.sms < 0) return INVALID;
    if (op.sms == 0 || op.sms >= sim::SMS) sim::count("products_on_every_sm");
    require("workspace", workspace, workspace_bytes, 256);
    if (as_grouped(d_layout))
        return queue_grouped({op, needs, *as_grouped(a_layout), *as_grouped(b_layout), *as_grouped(d_layout),
                              (void *const *)a, (void *const *)b, (void *const *)d, (const float *)alpha,
                              (const float *)beta, false},
                             stream);
    Product p = {op, read<Layout>(a_layout), read<Layout>(b_layout), read<Layout>(d_layout), a, b,
                 d,  *(const float *)alpha,  *(const float *)beta};
    if (cublasStatus_t status = check_problem(p.op, p.a, p.b, p.d)) return status;
    require_operands(p, needs);
    int64_t depth = op.transpose_a == CUBLAS_OP_T ? p.a.rows : p.a.columns;
    if (cublasLtGetVersion() < 130800 && depth % needs.splits() && depth / needs.splits() % 8 == 0)
        sim::refuse("this cuBLASLt gets a depth of %ld wrong in %d parts", depth, needs.splits());
    sim::count("products");
    sim::enqueue(stream, [p] {
        p.run();
        return sim::Outcome::done;
    });
    return OK;
}
