import numpy as np
import pytest

from monai_gpu.cli.picture import TILE, Column, label_colour, render


def box_of(picture, colour):
    """Left, top, width and height of the pixels in this colour."""
    rows, columns = np.nonzero((np.array(picture) == colour).all(axis=-1))
    return columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1


def draw(label, spacing=(1, 1, 1), affine=None, image=None):
    image = np.zeros((1, *label.shape[1:])) if image is None else image
    return render([[Column("title", image, label, np.diag([*spacing, 1]))]], "caption", affine)


def test_a_square_in_millimetres_is_drawn_square():
    label = np.zeros((1, 32, 8))
    label[0, 8:24, 2:6] = 117
    assert box_of(draw(label, (1, 4, 1)), label_colour(117))[2:] == (TILE // 2, TILE // 2)


def test_each_plane_goes_through_a_small_lesion_in_true_aspect():
    label = np.zeros((1, 32, 32, 8))
    label[0, 2:6, 3:7, 1] = 1
    rows = (np.array(draw(label, (1, 1, 4))) == label_colour(1)).all(axis=-1).sum(axis=1)
    assert np.count_nonzero(rows) == 3 * TILE // 8
    assert np.count_nonzero(rows == TILE // 8) == 3 * 2  # top and bottom edges


def test_the_same_anatomy_looks_the_same_however_it_is_stored():
    image = np.random.default_rng(0).random((1, 6, 8, 8))
    label = np.zeros(image.shape, np.uint8)
    label[0, 1, 2:5, 3:6] = 2
    stored = [array[:, ::-1].swapaxes(2, 3) for array in (label, image)]
    affine = np.diag([-1.0, 2, 3, 1])[:, [0, 2, 1, 3]]
    assert draw(stored[0], (1, 3, 2), affine, stored[1]) == draw(label, (1, 2, 3), np.eye(4), image)


def test_one_hot_labels_look_like_class_numbers():
    label = np.zeros((1, 8, 8), int)
    label[0, 1:4], label[0, 5:7] = 1, 2
    assert draw(np.eye(3)[label[0]].transpose(2, 0, 1)) == draw(label)


def test_a_region_inside_another_stays_visible():
    masks = np.zeros((2, 8, 8))
    masks[0, 3:5, 3:5] = masks[1, 2:6, 2:6] = 1
    assert [box_of(draw(masks), label_colour(value))[2] for value in (1, 2)] == [TILE // 4, TILE // 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, 0.0, 5.0])
def test_an_image_without_contrast_is_black(value):
    picture = render([[Column("", np.full((1, 4, 4), value), None, np.eye(4))]], "")
    assert box_of(picture, (0, 0, 0))[2:] == (TILE, TILE)


def test_a_group_shares_its_grey_scale():
    dark, bright = (Column("", np.full((1, 4, 4), value), None, np.eye(4)) for value in (1.0, 2.0))
    picture = render([[dark, bright]], "")
    assert box_of(picture, (0, 0, 0))[0] + TILE < box_of(picture, (255, 255, 255))[0]
