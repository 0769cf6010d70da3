/* Pictures that keep their shape: their grids, and how they are fitted, packed, dealt and loaded. */
#include "base/number.h"
#include "base/random.h"
#include "data/schedule.h"
#include "tests/data/fixtures.h"

static DataOptions seen_whole(int64_t side) {
    DataOptions options = test_options();
    options.image = (ImageFormat){.tiling = TILING_WHOLE, .filter = FILTER_BICUBIC, .tile_tokens = 1};
    options.force_image_size = side;
    options.use_thumbnail = false;
    options.image_min_token_num = 4;
    options.image_max_token_num = 16384;
    return options;
}

/* The grids are those of transformers' smart_resize. */
static void a_picture_is_rounded_shrunk_or_enlarged(void **state) {
    (void)state;
    static const struct {
        Size size;
        int64_t least, most;
        Size grid;
    } cases[] = {
        {{48, 80}, 4, 16384, {2, 2}},         {{112, 144}, 4, 16384, {4, 4}}, {{16, 16}, 4, 16384, {2, 2}},
        {{640, 427}, 4, 16384, {20, 13}},     {{640, 427}, 4, 100, {12, 8}},  {{640, 427}, 300, 16384, {22, 15}},
        {{8000, 6000}, 4, 16384, {147, 110}}, {{2000, 31}, 4, 48, {55, 1}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        DataOptions options = seen_whole(32);
        options.image_min_token_num = cases[i].least;
        Size grid = choose_grid(&options, cases[i].size, cases[i].most);
        assert_int_equal(grid.width, cases[i].grid.width);
        assert_int_equal(grid.height, cases[i].grid.height);
    }
}

static const char *showing(Size size) { return string("{'image': '%s', 'text': 'A'}", write_picture(size)); }

static void a_sliver_is_a_bad_record(void **state) {
    (void)state;
    assert_contains(outcome(seen_whole(32), showing((Size){402, 2})), "402 x 2 pixels");
    assert_null(strstr(outcome(seen_whole(32), showing((Size){400, 2})), "bad"));
}

static void a_long_sample_is_told_its_limit_or_fitted(void **state) {
    (void)state;
    DataOptions options = seen_whole(4);
    options.max_seq_length = 60;
    const char *record = showing((Size){80, 80});
    assert_contains(outcome(options, record), "or --image_max_token_num 63");
    options.fit_tiles = true;
    use_records(&options, record);
    Dataset *dataset = open_dataset(&options);
    assert_int_equal(dataset_sample_size(dataset, 0).tiles, 7 * 7);
    dataset_close(dataset);
}

static void a_pack_s_limit_counts_units_of_256_tiles(void **state) {
    (void)state;
    DataOptions options = seen_whole(4);
    options.use_packed_ds = true;
    options.num_images_expected = 1;
    assert_null(strstr(outcome(options, showing((Size){64, 64})), "bad"));
    assert_contains(outcome(options, showing((Size){64, 68})), "a pack holds 256; it needs --num_images_expected 2");
}

/* Each picture's grid must follow its pixels. */
static void assert_fits(const Dataset *dataset, const Pack *pack, Capacity capacity) {
    assert_true(pack->rows <= capacity.rows && pack->tiles <= capacity.tiles);
    for (int32_t i = 0, tile = 0; i < pack->n_samples; i++) {
        Pack alone;
        Error err;
        assert_ok(dataset_load(dataset, pack->samples[i].id, &alone, &err), err);
        assert_memory_equal(pack->grids + tile, alone.grids, alone.tiles * sizeof(TileGrid));
        for (int32_t t = 0; t < alone.tiles; t++) assert_true(tiles_in(alone.grids[t]) <= capacity.largest_view);
        tile += alone.tiles;
        pack_free(&alone);
    }
}

static void every_pack_fits_also_when_a_picture_has_gone(void **state) {
    (void)state;
    enum { SAMPLES = 40, EPOCHS = 3 };
    for (int packing = 0; packing < 2; packing++) {
        const char *lost = write_picture((Size){20, 12});
        Text records = {0};
        text_printf(&records, "{'image': '%s', 'text': 'A'}\n", lost);
        for (int i = 1; i < SAMPLES; i++) {
            const char *picture = write_picture((Size){8 + random_below(1, i, 90), 8 + random_below(2, i, 90)});
            text_printf(&records, "{'image': ['%s', '%s'], 'text': '%0*d'}\n", picture, i % 4 ? "" : picture, 9 * i, i);
        }
        DataOptions options = seen_whole(4);
        options.use_packed_ds = packing;
        options.max_packed_tokens = 2000;
        use_records(&options, records.data);
        Dataset *dataset = open_dataset(&options);
        assert_int_equal(remove(lost), 0);
        Schedule *schedule = schedule_create(dataset, &(ScheduleOptions){.packs = 1, .samples_per_pack = 7});
        ScheduleSize size = schedule_size(schedule);
        Loader *loader = loader_start(schedule, 0, 1, 0, EPOCHS * size.steps);
        Text skipped = {0};
        int64_t loaded = 0;
        for (int64_t step = 0; step < EPOCHS * size.steps; step++) {
            const Pack *pack = loader_next(loader, &skipped);
            assert_fits(dataset, pack, size.capacity);
            loaded += pack->n_samples;
        }
        assert_int_equal(loaded, EPOCHS * (SAMPLES - 1));
        loader_stop(loader);
        schedule_destroy(schedule);
        dataset_close(dataset);
        free(skipped.data);
        free(records.data);
    }
}

/* One picture of 64 tiles has four times the pairs of four pictures of 16. */
static void dealing_counts_the_pairs_within_each_picture(void **state) {
    (void)state;
    const char *small = write_picture((Size){16, 16});
    DataOptions options = seen_whole(4);
    use_records(&options, string("%s\n{'image': ['%s', '%s', '%s', '%s'], 'text': 'A'}", showing((Size){32, 32}), small,
                                 small, small, small));
    Dataset *dataset = open_dataset(&options);
    Schedule *schedule =
        schedule_create(dataset, &(ScheduleOptions){.packs = 2, .samples_per_pack = 1, .tile_pair_cost = 1});
    assert_near(schedule_imbalance(schedule, 2), 4 / 2.5, 1e-9);
    assert_int_equal(schedule_size(schedule).capacity.largest_view, 64);
    schedule_destroy(schedule);
    dataset_close(dataset);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_picture_is_rounded_shrunk_or_enlarged),
        cmocka_unit_test(a_sliver_is_a_bad_record),
        cmocka_unit_test(a_long_sample_is_told_its_limit_or_fitted),
        cmocka_unit_test(a_pack_s_limit_counts_units_of_256_tiles),
        cmocka_unit_test(every_pack_fits_also_when_a_picture_has_gone),
        cmocka_unit_test(dealing_counts_the_pairs_within_each_picture),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
