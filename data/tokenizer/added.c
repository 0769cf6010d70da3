#include "data/tokenizer/added.h"

#include "base/memory.h"

/* The child of a node for this byte, which is added if there is none. The parent of a root is 0. */
static int32_t child_for(AddedTokens *added, int32_t parent, uint8_t byte) {
    int32_t first = parent ? added->nodes[parent].child : added->roots[byte];
    for (int32_t node = first; node; node = added->nodes[node].sibling)
        if (added->nodes[node].byte == byte) return node;
    if (added->count == 0) APPEND(added->nodes, added->count, (AddedToken){0});
    APPEND(added->nodes, added->count, ((AddedToken){.sibling = first, .byte = byte}));
    *(parent ? &added->nodes[parent].child : &added->roots[byte]) = added->count - 1;
    return added->count - 1;
}

void added_insert(AddedTokens *added, const char *text, int64_t size, int32_t id, bool lstrip, bool rstrip) {
    int32_t node = 0;
    for (int64_t at = 0; at < size; at++) node = child_for(added, node, text[at]);
    AddedToken *token = &added->nodes[node];
    if (token->is_token) return;
    token->is_token = true;
    token->size = size;
    token->id = id;
    token->lstrip = lstrip;
    token->rstrip = rstrip;
}

const AddedToken *added_at(const AddedTokens *added, const char *text, int64_t size) {
    const AddedToken *longest = NULL;
    int32_t node = added->roots[(uint8_t)text[0]];
    for (int64_t at = 0; node && at < size;) {
        const AddedToken *here = &added->nodes[node];
        if (here->byte != (uint8_t)text[at]) {
            node = here->sibling;
            continue;
        }
        if (here->is_token) longest = here;
        node = here->child;
        at++;
    }
    return longest;
}
