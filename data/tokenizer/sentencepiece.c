#include "data/tokenizer/sentencepiece.h"

#include <math.h>
#include <utf8proc.h>

#include "base/hash.h"
#include "base/memory.h"

/* Protocol buffers */

typedef struct {
    const char *at, *end;
} Bytes;

typedef struct {
    uint64_t number;
    uint64_t value; /* of a number or a switch, or the bits of a float */
    Bytes bytes;    /* of a string or an inner message */
} Field;

static int64_t size_of(Bytes bytes) { return bytes.end - bytes.at; }

static bool take_varint(Bytes *rest, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && rest->at < rest->end; shift += 7) {
        uint8_t byte = *rest->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

static bool take_bytes(Bytes *rest, uint64_t size, Bytes *taken) {
    if (size > (uint64_t)size_of(*rest)) return false;
    *taken = (Bytes){rest->at, rest->at + size};
    rest->at = taken->end;
    return true;
}

/* False if the message does not go on with a whole field. None has the number 0, so the zeros that a broken download
 * leaves are not skipped, which would shift the id of every later piece. */
static bool take_field(Bytes *rest, Field *field) {
    enum { VARINT = 0, FIXED_64 = 1, SIZED = 2, FIXED_32 = 5 };
    uint64_t key, size;
    if (!take_varint(rest, &key) || key >> 3 == 0) return false;
    *field = (Field){.number = key >> 3, .bytes = {rest->at, rest->at}};
    uint64_t form = key & 7;
    if (form == VARINT) return take_varint(rest, &field->value);
    if (form == SIZED) return take_varint(rest, &size) && take_bytes(rest, size, &field->bytes);
    Bytes fixed;
    if ((form != FIXED_32 && form != FIXED_64) || !take_bytes(rest, form == FIXED_32 ? 4 : 8, &fixed)) return false;
    memcpy(&field->value, fixed.at, size_of(fixed));
    return true;
}

/* The file. The fields' numbers and defaults are those of sentencepiece_model.proto. */

enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE }; /* a piece's type */
enum { UNIGRAM = 1, BPE };

typedef struct {
    Bytes text;
    float score;
    uint64_t type;
} Piece;

typedef struct {
    Piece *pieces; /* by id */
    int32_t count;
    bool has_normalizer_spec; /* which comes last */
    uint64_t model_type;
    bool byte_fallback, precompiled_charsmap, add_dummy_prefix, remove_extra_whitespaces, escape_whitespaces;
} ModelProto;

static bool parse_piece(Bytes message, ModelProto *model) {
    Piece piece = {.text = {message.at, message.at}, .type = NORMAL};
    for (Field field; size_of(message) > 0;) {
        if (!take_field(&message, &field)) return false;
        if (field.number == 1) piece.text = field.bytes;
        if (field.number == 2) memcpy(&piece.score, &field.value, sizeof piece.score);
        if (field.number == 3) piece.type = field.value;
    }
    APPEND(model->pieces, model->count, piece);
    return size_of(piece.text) > 0 && !isnan(piece.score) && piece.type >= NORMAL && piece.type <= BYTE &&
           model->count <= MAX_TOKEN_ID;
}

static bool parse_trainer_spec(Bytes message, ModelProto *model) {
    for (Field field; size_of(message) > 0;) {
        if (!take_field(&message, &field)) return false;
        if (field.number == 3) model->model_type = field.value;
        if (field.number == 35) model->byte_fallback = field.value;
    }
    return true;
}

static bool parse_normalizer_spec(Bytes message, ModelProto *model) {
    model->has_normalizer_spec = true;
    for (Field field; size_of(message) > 0;) {
        if (!take_field(&message, &field)) return false;
        if (field.number == 2) model->precompiled_charsmap = size_of(field.bytes) > 0;
        if (field.number == 3) model->add_dummy_prefix = field.value;
        if (field.number == 4) model->remove_extra_whitespaces = field.value;
        if (field.number == 5) model->escape_whitespaces = field.value;
    }
    return true;
}

static bool parse(Bytes message, ModelProto *model) {
    *model = (ModelProto){
        .model_type = UNIGRAM, .add_dummy_prefix = true, .remove_extra_whitespaces = true, .escape_whitespaces = true};
    for (Field field; size_of(message) > 0;) {
        if (!take_field(&message, &field)) return false;
        if (field.number == 1 && !parse_piece(field.bytes, model)) return false;
        if (field.number == 2 && !parse_trainer_spec(field.bytes, model)) return false;
        if (field.number == 3 && !parse_normalizer_spec(field.bytes, model)) return false;
    }
    return model->has_normalizer_spec;
}

static bool check_settings(const ModelProto *model, Error *err) {
    const struct {
        bool holds;
        const char *what;
    } refused[] = {
        {model->model_type != BPE, "a model_type other than BPE"},
        {!model->byte_fallback, "byte_fallback off"},
        {model->precompiled_charsmap, "a table for normalisation (precompiled_charsmap)"},
        {model->add_dummy_prefix, "add_dummy_prefix on"},
        {model->remove_extra_whitespaces, "remove_extra_whitespaces on"},
        {!model->escape_whitespaces, "escape_whitespaces off"},
    };
    for (int i = 0; i < COUNT_OF(refused); i++)
        if (refused[i].holds) return fail(err, "it has %s, which is not implemented", refused[i].what);
    return true;
}

/* From pieces to merges */

typedef struct {
    const ModelProto *model;
    json_t *ids; /* of all pieces, by text */
    MergeRule *rules;
    int64_t n_rules;
} Vocabulary;

static int32_t id_of(const Vocabulary *v, Bytes text) {
    return token_id_from(json_object_getn(v->ids, text.at, size_of(text)));
}

static bool has_type(const Vocabulary *v, int32_t id, uint64_t type) {
    return id >= 0 && v->model->pieces[id].type == type;
}

static bool enter_pieces(Tokenizer *t, const Vocabulary *v, Error *err) {
    bpe_start_from_characters(&t->bpe);
    for (int32_t id = 0; id < v->model->count; id++) {
        Piece piece = v->model->pieces[id];
        if (piece.type == UNUSED) return fail(err, "piece %d has the type UNUSED, which is not implemented", id);
        if (id_of(v, piece.text) >= 0) return fail(err, "piece %d repeats an earlier one; copy the file again", id);
        json_object_setn_new_nocheck(v->ids, piece.text.at, size_of(piece.text), json_integer(id));
        bpe_add_entry(&t->bpe, id, piece.text.at, size_of(piece.text));
        if (piece.type == USER_DEFINED)
            added_insert(&t->user_defined, piece.text.at, size_of(piece.text), id, false, false);
    }
    return bpe_find_bytes(&t->bpe, v->ids) || fail(err, "some byte has no piece to fall back on; copy the file again");
}

/* The higher the score, the lower the rank. Equal scores have equal ranks, so the leftmost pair wins. */
static uint32_t rank_of(float score) {
    uint32_t bits, sign = 1u << 31;
    memcpy(&bits, &score, sizeof bits);
    return score > 0 ? ~bits & ~sign : bits | sign;
}

/* SentencePiece joins any two neighbours that spell a normal piece, so each way to cut one in two is a merge. */
static bool add_rules_for(Vocabulary *v, int32_t id, Error *err) {
    Piece piece = v->model->pieces[id];
    for (const char *cut = piece.text.at; cut < piece.text.end;) {
        int32_t c;
        int64_t length = utf8proc_iterate((const uint8_t *)cut, piece.text.end - cut, &c);
        if (length <= 0 || id_of(v, (Bytes){cut, cut + length}) < 0)
            return fail(err, "piece %d holds a character that is no piece itself, which is not implemented", id);
        cut += length;
        int32_t left = id_of(v, (Bytes){piece.text.at, cut}), right = id_of(v, (Bytes){cut, piece.text.end});
        if (has_type(v, left, NORMAL) && has_type(v, right, NORMAL))
            APPEND(v->rules, v->n_rules,
                   ((MergeRule){.left = left, .right = right, .joined = id, .rank = rank_of(piece.score)}));
    }
    return true;
}

static bool build(Tokenizer *t, const ModelProto *model, Error *err) {
    Vocabulary v = {.model = model, .ids = json_object()};
    bool ok = enter_pieces(t, &v, err);
    for (int32_t id = 0; ok && id < model->count; id++)
        if (has_type(&v, id, NORMAL)) ok = add_rules_for(&v, id, err);
    if (ok) bpe_set_merges(&t->bpe, v.rules, v.n_rules);
    json_decref(v.ids);
    free(v.rules);
    return ok;
}

bool sentencepiece_read(Tokenizer *t, const Text *file, Error *err) {
    ModelProto model = {0};
    bool ok = (file->size > 0 && parse((Bytes){file->data, file->data + file->size}, &model)) ||
              fail(err, "it is not a whole SentencePiece model; download it again (a Git LFS pointer needs `git lfs "
                        "pull`)");
    ok = ok && check_settings(&model, err) && build(t, &model, err);
    t->normalizer.marks_spaces = true;
    t->hash = hash_bytes(0, file->data, file->size);
    free(model.pieces);
    return ok;
}
