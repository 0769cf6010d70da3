/* A picture is a file or base64 text. A video is a folder of frames or a GIF. */
#include "data/visual.h"

#include <stdlib.h>

#include "base/number.h"
#include "base/path.h"
#include "base/random.h"
#include "data/base64.h"
#include "data/frames.h"

static bool unreadable(const char *path, Fault *fault) {
    error_prefix(&fault->why, "image %s", path ? escaped(path).text : "in base64");
    return blame_as(fault, CAUSE_UNREADABLE);
}

/* A NULL path means the embedded bytes. */
static bool read_header(Visual *v, const char *path, Fault *fault) {
    File file = {0};
    if (path && !file_open(&file, path, &fault->why)) return blame_as(fault, CAUSE_UNREADABLE);
    bool ok = image_header(path ? &file : NULL, &v->embedded, &v->header, &fault->why);
    file_close(&file);
    if (!ok) return unreadable(path, fault);
    v->size = image_size(v->header, v->options->stored_pixels);
    return check_picture_size(v->options, v->size, &fault->why) || unreadable(path, fault);
}

static bool read_frames(const Visual *v, const char *path, FrameVisitor *visit, void *context, Fault *fault) {
    Text content = {0};
    bool ok = !path || file_read_all(path, MAX_IMAGE_BYTES, &content, &fault->why) || blame_as(fault, CAUSE_UNREADABLE);
    if (ok && !image_decode(path ? &content : &v->embedded, v->options->stored_pixels, visit, context, &fault->why))
        ok = unreadable(path, fault);
    free(content.data);
    return ok;
}

Path frame_path(const Visual *v, int64_t frame, Dependencies *dependencies) {
    Path path = path_join(v->path, v->frames.names[frame]);
    if (dependencies) depend_on(dependencies, path.text);
    return path;
}

static bool open_folder(Visual *v, Dependencies *dependencies, Fault *fault) {
    if (!frames_list(v->path, &v->frames, &fault->why)) return blame_as(fault, CAUSE_UNREADABLE);
    v->n_frames = v->frames.count;
    if (v->n_frames == 0) return blame(fault, CAUSE_MISSING, "the folder %s holds no frames", escaped(v->path).text);
    /* A video may have thousands of frames, so only --decode looks past the first. */
    for (int64_t i = 1; v->options->decode && i < v->n_frames; i++) frame_path(v, i, dependencies);
    return read_header(v, frame_path(v, 0, dependencies).text, fault);
}

static bool count_frame(void *count, const Image *frame) {
    (void)frame;
    *(int64_t *)count += 1;
    return true;
}

static bool open_video(Visual *v, Dependencies *dependencies, Fault *fault) {
    if (v->path && path_is_folder(v->path)) return open_folder(v, dependencies, fault);
    bool is_picture = read_header(v, v->path, fault);
    if (is_picture && v->header.codec == CODEC_GIF) return read_frames(v, v->path, count_frame, &v->n_frames, fault);
    if (is_picture)
        return blame(fault, CAUSE_VIDEO_FILE,
                     "a video is given as a still picture, or a list of them; put its frames in a folder of their "
                     "own and name that, or give them as \"image\"");
    return blame(fault, CAUSE_VIDEO_FILE,
                 "a video must be a folder of frames or a GIF; "
                 "run: mkdir FRAMES && ffmpeg -i %s -vf fps=2 -q:v 2 FRAMES/frame_%%d.jpg",
                 path_quoted(v->path ? v->path : "VIDEO").text);
}

static bool locate(Visual *v, const char *name, Dependencies *dependencies, Fault *fault) {
    const char *base64 = base64_picture_in(name);
    if (base64) {
        base64_decode(base64, &v->embedded);
        return true;
    }
    if (starts_with(name, "file://")) name += strlen("file://");
    Path path;
    if (find_file(&v->source->folders, name, &path, dependencies)) {
        v->path = format_string("%s", path.text);
        return true;
    }
    if (strstr(path.text, "://"))
        return blame(fault, CAUSE_URL, "%s is a URL, and URLs are never fetched",
                     escaped(strstr(name, "://") ? name : path.text).text);
    return blame(fault, CAUSE_MISSING, "%s does not exist", escaped(path.text).text);
}

bool visual_open(Visual *v, const char *name, Dependencies *dependencies, Fault *fault) {
    if (!locate(v, name, dependencies, fault)) return false;
    if (v->kind == VISUAL_VIDEO) return open_video(v, dependencies, fault);
    return read_header(v, v->path, fault);
}

void visual_close(Visual *v) {
    free(v->path);
    free(v->embedded.data);
    listing_free(&v->frames);
}

void visual_divide(Visual *v, int64_t limit) {
    limit = min64(limit, v->limit);
    v->grid = v->kind == VISUAL_VIDEO ? (Size){1, 1} : choose_grid(v->options, v->size, limit);
    v->tiles = v->kind == VISUAL_VIDEO ? limit : count_tiles(v->options, v->grid);
}

typedef struct {
    const Visual *visual;
    uint64_t key;
    uint8_t *out;
    int64_t frame, done; /* the frame about to be shown, and the tiles written */
} Cutter;

/* A video is divided into equal stretches, one for each tile, and a frame is drawn from each. */
static int64_t next_wanted_frame(const Cutter *c) {
    const Visual *v = c->visual;
    if (!c->out || v->kind == VISUAL_IMAGE) return c->frame;
    int64_t first = c->done * v->n_frames / v->tiles, end = (c->done + 1) * v->n_frames / v->tiles;
    return first + random_below(random_key(c->key, DRAW_FRAMES), c->done, end - first);
}

static bool cut_frame(void *context, const Image *frame) {
    Cutter *c = context;
    const Visual *v = c->visual;
    if (c->out && c->frame == next_wanted_frame(c)) {
        bool pad = v->options->pad2square && !v->options->dynamic_image_size && !v->source->augment;
        cut_tiles(v->options, frame, v->grid, pad, c->out + c->done * tile_bytes(v->options));
        c->done += count_tiles(v->options, v->grid);
    }
    c->frame++;
    return v->kind == VISUAL_VIDEO && v->frames.count == 0 && c->done < v->tiles;
}

bool visual_decode(const Visual *v, Draw draw, uint8_t *out, Fault *fault) {
    enum { LOWEST_QUALITY = 75, QUALITIES = 26 };
    Cutter c = {.visual = v, .key = draw.key, .out = out};
    if (v->frames.count == 0 && !read_frames(v, v->path, cut_frame, &c, fault)) return false;
    while (c.frame < v->frames.count && c.done < v->tiles) {
        c.frame = next_wanted_frame(&c);
        if (!read_frames(v, frame_path(v, c.frame, NULL).text, cut_frame, &c, fault)) return false;
    }
    Size tile = {v->options->force_image_size, v->options->force_image_size};
    for (int64_t i = 0; draw.augment && v->source->augment && i < c.done; i++) {
        int64_t view = is_seen_whole(v->options) ? 0 : i; /* tiles that are seen together get one quality */
        image_degrade(out + i * tile_bytes(v->options), tile,
                      LOWEST_QUALITY + random_below(random_key(draw.key, DRAW_AUGMENT), view, QUALITIES));
    }
    return !out || c.done == v->tiles || blame(fault, CAUSE_UNREADABLE, "a video changed while in use");
}
