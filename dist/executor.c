#include "dist/executor.h"

static bool moves_data(OpKind kind) {
    return kind == OP_GATHER || kind == OP_REDUCE || kind == OP_DISPATCH || kind == OP_COMBINE || kind == OP_SHARE ||
           kind == OP_COLLECT;
}

int issue_in_order(const Op *ops, int n_ops, Run *run, Error *err) {
    for (int at = 0; at < n_ops; at++) {
        op_enter(run, ops, at);
        bool ok = moves_data(ops[at].kind) ? op_communicate(run, &ops[at], err) : op_compute(run, &ops[at], err);
        if (!ok || !op_leave(run, ops, at, err)) return at;
    }
    return n_ops;
}

void execute(const Plan *plan, Run *run) {
    Error err;
    if (issue_in_order(plan->ops, plan->n_ops, run, &err) < plan->n_ops) watchdog_fail(&err);
}
