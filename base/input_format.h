/* How a model expects its text and pictures, as plain data. model/ fills these in and data/ follows them. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, CHAT_ROLES } Role;

/* The text around the list of tools in the system turn, around a call in an answer, and around a tool's response. */
typedef struct {
    const char *name; /* as --agent_template takes it */
    const char *list_open, *list_close;
    bool list_first; /* the system text follows the list, and not the other way round */
    const char *call_open, *call_close;
    const char *before_calls; /* parts them from an answer's text, if it has any besides its thinking */
    bool calls_as_tags;       /* a call is <function=NAME> around a <parameter=KEY> for each argument, and not JSON */
    const char *response_open, *response_close;
} ToolFormat;

/* The text around a name that a record refers to, and around the coordinates of a box. */
typedef struct {
    const char *ref_open, *ref_close;
    const char *box_open, *box_close;
    const char *after_x, *between_corners;
} GroundingFormat;

/* The two trainers make different samples of one record and one template. docs/templates.md has both sets of rules. */
typedef enum {
    RULES_SWIFT,    /* turns alternate, an answer has parts, and labelled and unlabelled text are tokenized apart */
    RULES_INTERNVL, /* turns stay as they are, each is tokenized whole, and a separator follows the last one too */
} ChatRules;

enum { MAX_NEEDED_TOKENS = 2, MAX_STOP_TOKENS = 2 };

/* A chat template. A string that is left NULL is empty, unless its comment says otherwise. A conversation is
 *
 *     begin   header space TEXT end   separator   header space TEXT end   ...
 *
 * and an answer's `space TEXT end` is labelled. */
typedef struct {
    const char *name; /* as --template takes it, or under RULES_INTERNVL --conv_style */
    ChatRules rules;
    const char *needs[MAX_NEEDED_TOKENS]; /* the tokenizer must have each as a single token */

    const char *begin; /* NULL stands for the token that the tokenizer puts before a text, if it has one */
    const char *headers[CHAT_ROLES], *end, *separator;
    const char *space;          /* left out before a picture */
    const char *default_system; /* for a record that brings none; NULL for no system turn */
    const char *after_system;   /* if it is set, the system text and this open the first question, in one turn */
    bool strips_newlines;       /* from both ends of an answer, unless it has several parts */
    bool trims;                 /* texts lose the white space around them, and thinking is padded in one way */
    bool thinks;                /* under LABEL_LAST_ROUND, earlier answers lose their thinking */
    const char *empty_thinking; /* goes before an answer that does not start by thinking */

    /* A picture is `image_open SLOTS image_close`, with ImageFormat.tile_tokens slots for each of its tiles. */
    const char *image_token; /* a slot; NULL in a format for text alone */
    const char *image_open, *image_close;
    const char *after_image;            /* follows every picture, and is not labelled either */
    const char *path_open, *path_close; /* a path between these, in a record's text, shows that picture; or NULL */
    bool tiles_by_processor;     /* the model's processor files give the defaults for a tile's size and the limits */
    const char *after_added_tag; /* follows a picture that the record's text does not place with a tag of its own */
    /* With a tile_open, a grid of tiles is spelled out first: `tile_open SLOTS` for each tile, row_end after each row,
     * and grid_end. The picture's own slots are then those of its thumbnail. */
    const char *tile_open; /* a printf format of the row and the column, which are ints from 1 */
    const char *row_end, *grid_end;
    /* A video is `frame_open PICTURE` for each frame, with frame_separator between them. */
    const char *frame_open; /* a printf format of the frame's number, an int from 1; NULL if videos are not taken */
    const char *frame_separator;

    const ToolFormat *tools;                  /* NULL if tools are not taken */
    const GroundingFormat *grounding;         /* NULL if a record's "objects" are not taken */
    const char *stop_tokens[MAX_STOP_TOKENS]; /* any of them ends an answer, generated or in a record's last turn */
} ChatFormat;

/* How a picture becomes a grid of square tiles. The flags in DataOptions give the sizes and the limits. */
typedef enum {
    TILING_BY_ASPECT, /* it is stretched over the grid nearest to its shape, within a number of tiles */
    TILING_BY_EDGE,   /* it is scaled to a given longest edge, and stretched to the next whole tiles */
    /* It keeps its size, to the nearest tile and within limits. A tile is small, and all of them pass the tower as one
     * sequence. */
    TILING_WHOLE,
} Tiling;

typedef enum { FILTER_BICUBIC, FILTER_BILINEAR, FILTER_LANCZOS } Filter; /* Pillow's */

typedef struct {
    Tiling tiling;
    Filter filter;
    int64_t tile_tokens;   /* the slots of a tile; 0 if the model has no vision part */
    float mean[3], std[3]; /* a byte of red, green or blue becomes (byte / 255 - mean) / std */
} ImageFormat;

/* The packer and --num_images_expected count a sample's tiles in units of so many, rounded up. */
static inline int64_t tile_unit(const ImageFormat *image) { return image->tiling == TILING_WHOLE ? 256 : 1; }
static inline int64_t in_tile_units(const ImageFormat *image, int64_t tiles) {
    return (tiles + tile_unit(image) - 1) / tile_unit(image);
}
