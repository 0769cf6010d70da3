/* How a block enters its parameters in the table.
 *
 * LoRA's dropout is salted with an adapter's Param, which is its place in the order of declaration. So that order is
 * part of a run's result, and of every checkpoint: a new parameter may be declared only where a new switch asks. */
#pragma once
#include "base/text.h"
#include "model/parameters.h"

#define SHAPE(...) ((Shape){COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

/* A module's full name, in the model's files and in transformers' memory. */
typedef struct {
    Str disk, memory;
} Module;

Module root_module(const Parameters *parameters, RootName root);
Module tower_module(const Parameters *parameters);
Module submodule(Module parent, const char *name);

/* Where declarations go: a buffer, and the module that their names are below. */
typedef struct {
    Parameters *parameters;
    int buffer;
    Module module;
} Scope;

typedef struct {
    const char *name; /* in plans and reports */
    Module module;
    Part part;
    int64_t experts; /* these three are as in Buffer */
    int pool;
    bool trained;
} BufferSpec;

Scope declare_buffer(Parameters *parameters, BufferSpec spec);
Scope scope_within(const Scope *scope, const char *name);

typedef struct {
    const char *name;
    Shape shape;
    Shape stored_shape; /* if it differs */
    Init init;
    const char *copy_of; /* as in Tensor */
    bool decays;         /* as in transformers, all do but biases and the weights of norms */
} TensorSpec;

/* An array that is exactly one tensor. */
Param declare_tensor(const Scope *scope, TensorSpec spec);

typedef struct {
    const char *name;
    int64_t out;
} LinearSpec;

typedef struct {
    int64_t in;
    LinearSpec linears[MAX_STACKED];
    bool bias;
    const char *fused_name; /* in an experts' buffer: the tensor that may hold these linears of every expert */
    HeadGroups heads;       /* of a single linear's outputs: in the weight, the bias and an adapter's B alike */
} ProjectionSpec;

/* Each linear gets an adapter if the LoRA options ask for one. In an experts' buffer there is one for each expert. */
Projection declare_projection(const Scope *scope, ProjectionSpec spec);
