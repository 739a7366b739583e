import cv2
import h5py
import numpy as np
import pytest
import scipy.io
from PIL import Image
from support.lightfields import CARD, FAR, NEAR, make_card_field, to_view_array

from pdaf_hw.errors import InputError
from pdaf_offline.lightfield import Box, estimate_depth, load_light_field, locate_objects
from pdaf_offline.lightfield.storage import writer
from pdaf_offline.lightfield.storage.view_filenames import list_views
from pdaf_offline.lightfield.storage.writer import write_views

NAMINGS = {
    "benchmark": lambda row, column: f"input_Cam{5 * row + column:03d}.png",
    "counted from one": lambda row, column: f"{5 * row + column + 1}.png",
    "padded": lambda row, column: f"{row + 1:02d}_{column + 1:02d}.png",
    "prefixed": lambda row, column: f"View_{row:02d}_{column:02d}.PNG",
    "unpadded": lambda row, column: f"{row + 7}_{column + 7}.bmp",
    "gantry": lambda row, column: f"out_{row:02d}_{column:02d}_{9.5 * row - 19}_{column}.2_.tif",
    "counter from 28": lambda row, column: f"IMG_{28 + 5 * row + column:04d}.png",
    "counter from 12": lambda row, column: f"IMG_{12 + 5 * row + column:04d}.png",
    "counter from 1234": lambda row, column: f"IMG_{1234 + 5 * row + column}.png",
    "counter past 9999": lambda r, c: f"IMG_{(9990 + 5 * r + c) % 9999 + 1:04d}.png",
    "serpentine": lambda r, c: f"DSC{100 + 5 * r + (4 - c if r % 2 else c)}.png",
    "timestamps": lambda r, c: "20270107_12{:02d}{:02d}.png".format(*divmod(7 * (5 * r + c), 60)),
    "one each second": lambda row, column: f"2027-01-07 12.30.{5 * row + column:02d}.png",
    "signed": lambda row, column: f"view_{row - 2}_{column - 2}.png",
    "signed with plus": lambda row, column: f"y{row - 2:+d}-x{column - 2:+d}.png",
    "serial and column first": lambda r, c: f"IMG_0002_{5 * c + r + 1:03d}_{c + 1}_{r + 1}.png",
}


@pytest.fixture
def views():
    return to_view_array(make_card_field())


def save_directory(directory, views, naming=NAMINGS["prefixed"]):
    directory.mkdir(exist_ok=True)
    for row, column in np.ndindex(views.shape[:2]):
        Image.fromarray(views[row, column]).save(directory / naming(row, column))
    return directory


def test_names_in_steps_of_several_positions_are_noted(tmp_path, views):
    save_directory(tmp_path, views, lambda row, column: f"y{4 * row}_x{4 * column}.png")
    assert "4 positions apart on a 17x17 grid" in load_light_field(tmp_path).notes[0]
    assert_same(load_light_field(tmp_path, grid=(5, 5)), views)


def assert_same(field, views, tolerance=0.0):
    assert np.abs(to_view_array(field) / field.white_level - views / 255).max() <= tolerance + 1e-9


def measure_card_disparity(field):
    return np.median(estimate_depth(field).disparity[CARD.expand(-4).slices])


@pytest.mark.parametrize("naming", NAMINGS)
def test_every_naming_gives_the_same_views_despite_unrelated_files(tmp_path, views, naming):
    directory = save_directory(tmp_path / "vues de l'été", views, NAMINGS[naming])
    for unrelated in (
        "notes.txt",
        "._01_01.png",
        "preview.png",
        "depth_04_04.png",
        "01_01 (1).png",
    ):
        (directory / unrelated).write_text("not a view")
    assert_same(load_light_field(directory), views)


@pytest.mark.parametrize(
    ("names", "grid", "last"),
    [
        ([f"input_Cam{n:03d}.png" for n in (4, 36, 40, 44, 76)], (9, 9), (4, 8)),
        ([f"input_Cam{n:03d}.png" for n in range(80)], (9, 9), (7, 8)),
        ([f"04_{n:02d}.png" for n in range(9)], (9, 1), (8, 0)),
        ([f"2067_{n:02d}.png" for n in range(9)], (3, 3), (2, 2)),
        ([f"input_Cam{n:03d}.png" for n in range(289)], (17, 17), (16, 16)),
    ],
)
def test_partial_and_large_grids_are_parsed(tmp_path, names, grid, last):
    for name in names:
        (tmp_path / name).touch()
    paths, (layout, *_) = list_views(tmp_path)
    assert (layout.grid, tuple(layout.indices[-1]), paths[-1].name) == (grid, last, names[-1])


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        (["a.png"], "no numbered views"),
        (["0_0.png", "0_1.png", "1_0.png", "1_1.png", "1_1.jpg"], "the same view"),
        (["left_0.png", "left_1.png", "right_0.png", "right_1.png"], "two sets of views"),
    ],
)
def test_ambiguous_names_are_refused(tmp_path, names, expected_message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=expected_message):
        load_light_field(tmp_path)


def test_a_numbered_oblong_grid_needs_only_its_size(tmp_path, views):
    save_directory(tmp_path, views[1:4], NAMINGS["counted from one"])
    assert_same(load_light_field(tmp_path, grid=(5, 3)), views[1:4])


@pytest.mark.parametrize("naming", ["counter from 1234", "timestamps"])
@pytest.mark.parametrize("grid", [None, (5, 3)])
def test_the_parallax_gives_a_rectangular_grid(tmp_path, views, naming, grid):
    save_directory(tmp_path, views[1:4], NAMINGS[naming])
    assert_same(load_light_field(tmp_path, grid=grid), views[1:4])


@pytest.mark.parametrize("naming", [NAMINGS["counted from one"], lambda r, c: f"{5 * r + c}.png"])
def test_the_parallax_shows_which_end_of_a_sequence_is_missing(tmp_path, views, naming):
    save_directory(tmp_path, views, naming)
    for name in ("0.png", "25.png"):
        (tmp_path / name).unlink(missing_ok=True)
    field = load_light_field(tmp_path, grid=(5, 5))
    for offset in field.offsets:
        assert np.array_equal(field.view(*offset), make_card_field().view(*offset))


def test_shuffled_views_are_refused(tmp_path, views):
    order = np.random.default_rng(0).permutation(25)
    save_directory(tmp_path, views, lambda row, column: f"{order[5 * row + column]}.png")
    with pytest.raises(InputError, match="parallax contradicts a 5x5 grid"):
        load_light_field(tmp_path)


def test_a_grid_is_not_guessed_without_parallax(tmp_path, views):
    save_directory(tmp_path, np.tile(views[2, 2], (3, 5, 1, 1, 1)), NAMINGS["counted from one"])
    with pytest.raises(InputError, match="give --grid"):
        load_light_field(tmp_path)


def test_an_interrupted_write_does_not_load(tmp_path, monkeypatch):
    write_image = writer.write_image

    def write_until_interrupted(path, pixels):
        if path.name == "view_03_00.png":
            raise KeyboardInterrupt
        write_image(path, pixels)

    monkeypatch.setattr(writer, "write_image", write_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_views(make_card_field(), tmp_path)
    with pytest.raises(InputError, match="not written completely"):
        load_light_field(tmp_path)


def test_a_damaged_or_odd_sized_view_is_named(tmp_path, views):
    odd = save_directory(tmp_path, views) / "View_04_04.PNG"
    odd.write_bytes(odd.read_bytes()[:500])
    with pytest.raises(InputError, match=r"View_04_04\.PNG is not an image, or is damaged"):
        load_light_field(tmp_path)
    Image.fromarray(views[0, 0, :50]).save(odd)
    with pytest.raises(InputError, match=r"View_04_04\.PNG is 96x50"):
        load_light_field(tmp_path)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda views: views,
        lambda views: views / 255,
        lambda views: views.astype(np.float32),
        lambda views: views.astype(np.int64),
        lambda views: views.astype(">u2") * 257,
        lambda views: np.rint(views / 255 * 1023).astype(np.uint16),
        lambda views: views.transpose(0, 1, 4, 2, 3),
        lambda views: views.transpose(2, 3, 0, 1, 4),
        lambda views: views.reshape(25, *views.shape[2:]),
    ],
)
def test_arrays_in_any_common_order_and_type(tmp_path, views, arrange):
    np.save(tmp_path / "field.npy", arrange(views))
    assert_same(load_light_field(tmp_path / "field.npy"), views, tolerance=1e-3)


@pytest.mark.parametrize("version", ["7", "7.3"])
def test_lftoolbox_files_with_their_weight_channel(tmp_path, views, version):
    weighted = np.concatenate([views, np.ones_like(views[..., :1])], axis=-1) * np.uint16(257)
    path = tmp_path / "Decoded.MAT"
    if version == "7":
        scipy.io.savemat(
            path, {"LF": weighted, "Options": {"Precision": "single"}}, appendmat=False
        )
    else:
        with h5py.File(path, "w", userblock_size=512) as file:
            file["LF"] = weighted.T
            file.create_group("Options")
    assert_same(load_light_field(path), views)


@pytest.mark.parametrize("side", [5, 14])
def test_a_sixteen_bit_lenslet_image_with_alpha(tmp_path, side):
    views = to_view_array(make_card_field(side, side))
    lenslets = views.transpose(2, 0, 3, 1, 4).reshape(80 * side, 96 * side, 3) * np.uint16(257)
    cv2.imwrite(tmp_path / "eslf.png", cv2.cvtColor(lenslets, cv2.COLOR_RGB2BGRA))
    assert_same(load_light_field(tmp_path / "eslf.png"), views)


def test_a_photograph_is_not_decoded_as_lenslets(tmp_path, views):
    Image.fromarray(views[2, 2]).resize((448, 448)).save(tmp_path / "one.png")
    with pytest.raises(InputError, match="no pattern of lenslets"):
        load_light_field(tmp_path / "one.png")


@pytest.mark.parametrize(
    ("disorder", "words"),
    [
        (lambda views: views.swapaxes(0, 1), ["transposed"]),
        (lambda views: views[::-1], ["rows were reversed"]),
        (lambda views: views[:, ::-1], ["columns were reversed"]),
        (lambda views: views[::-1].swapaxes(0, 1), ["transposed", "mirrored"]),
    ],
)
def test_a_disordered_grid_is_corrected_and_noted(views, disorder, words):
    field = load_light_field(disorder(views))
    assert_same(field, views)
    assert all(word in note for word, note in zip(words, field.notes, strict=True))


def test_a_column_of_views_that_is_really_a_row(views):
    assert_same(load_light_field(views[2][:, None]), views[2:3])


def test_only_the_user_can_reverse_both_axes(views):
    assert measure_card_disparity(load_light_field(views[::-1, ::-1])) == pytest.approx(
        -NEAR, abs=0.04
    )
    assert_same(load_light_field(views[::-1, ::-1], reverse=True), views)


def test_dark_views_are_dropped_and_dim_ones_brightened(views):
    views[::4, ::4] //= 20
    views[2, ::4] = views[2, ::4] * 0.7
    field = load_light_field(views)
    assert (len(field.offsets), field.notes) == (21, ("dark views left out: 4",))
    assert field.view(2, 0) == pytest.approx(make_card_field().view(2, 0), abs=0.03)
    assert measure_card_disparity(field) == pytest.approx(NEAR, abs=0.04)


def test_a_written_field_keeps_its_centre(tmp_path):
    field = load_light_field(to_view_array(make_card_field(4, 4))[::-1, ::-1], reverse=True)
    write_views(field, tmp_path)
    assert np.array_equal(load_light_field(tmp_path).view(), field.view())


def test_benchmark_parameters_give_metres(tmp_path, views):
    text = (
        "[intrinsics]\nFocal_Length_mm = 100\nimage_resolution_x_px = 96\n"
        "image_resolution_y_px = 80\nsensor_size_mm = 32\n"
        "[extrinsics]\nbaseline_mm = 60\nfocus_distance_m = 6\n"
    )
    (save_directory(tmp_path, views) / "Parameters.cfg").write_text(
        text, "utf-8-sig", newline="\r\n"
    )
    geometry = load_light_field(tmp_path).geometry
    assert geometry.metres(np.float32([0, 3, FAR - 3])) == pytest.approx([6, 3, np.inf])


def test_oversized_arrays_are_refused_unread(tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.uint8, (17, 17, 4000, 4000))
    with h5py.File(tmp_path / "big.mat", "w") as file:
        file.create_dataset("LF", (3, 4000, 4000, 17, 17), np.uint8)
    for name in ("big.npy", "big.mat"):
        with pytest.raises(InputError, match="over the limit of 4 GiB"):
            load_light_field(tmp_path / name)
        (tmp_path / name).unlink()


@pytest.mark.parametrize("name", ["a.npy", "a.mat", "a.png", "a.lfr"])
@pytest.mark.parametrize("content", [b"", b"not what its name says" * 20])
def test_a_file_that_is_not_what_it_claims_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        load_light_field(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "boxes", "known"),
    [
        ("stegosaurus", [Box(30, 160, 120, 80), Box(60, 20, 130, 90)], [1.2, 0.1]),
        ("flower", [Box(30, 80, 200, 165), Box(60, 0, 150, 60)], [-0.57, -0.7]),
    ],
)
def test_real_captures_give_their_known_disparities(shared_data, name, boxes, known):
    located = locate_objects(load_light_field(shared_data / "lightfield" / name), boxes=boxes)
    assert [item.disparity for item in located] == pytest.approx(known, rel=0.08, abs=0.04)
