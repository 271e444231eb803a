import dataclasses
import io
from types import SimpleNamespace
from unittest.mock import Mock

import networkx as nx
import numpy as np
import pytest
from matplotlib.figure import Figure

import semx
from semx import plots
from semx.factors import InvalidOptionError, part_graph
from semx.plots.explanation import _compute_zoom_region

SCENE = semx.render_scenes(1, seed=5, classes=["cart"], objects=(2, 2))[0]
INVALID_MATHTEXT = r"$\nonsense{$"


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), dpi=20)


@pytest.fixture(scope="module")
def trace(detector):
    return detector.trace(SCENE.image, "cart")


@pytest.fixture(scope="module")
def even_voter_trace(trace):
    """A trace of the top network only, in which exactly the even parts vote."""
    top_network = trace.sources[0]
    solved_network = dataclasses.replace(
        top_network, beliefs=np.where(top_network.parts % 2, 0, 0.5)
    )
    return dataclasses.replace(trace.best(1), sources=[solved_network])


def test_plot_parts_ellipse_is_one_std_in_box_coordinates(ax):
    covariance = np.array([[0.02, 0.012], [0.012, 0.01]])
    graph = nx.relabel_nodes(
        part_graph([(0.25, 0), (0, 0)], [covariance] * 2), {0: INVALID_MATHTEXT}
    )
    plots.plot_parts(graph, ax, image=SCENE.image, box=(100, 50, 180, 90))
    angles = np.arange(8)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    offsets = (ax.patches[0].get_patch_transform().transform(circle) - (160, 70)) / (80, 40)
    assert np.einsum("ni,ij,nj->n", offsets, np.linalg.inv(covariance), offsets) == pytest.approx(1)
    assert [text.get_text() for text in ax.texts] == [INVALID_MATHTEXT, "1"]
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    assert 0 < left < 100 < 180 < right < 340
    assert 0 < top < 50 < 90 < bottom < 260


def test_trace_contains_detections_of_class(detector, trace):
    detections = [
        detection for detection in detector.detect(SCENE.image) if detection.label == "cart"
    ]
    assert len(detections) == 2
    assert [detection.parts for detection in trace.best(2).detections] == [
        detection.parts for detection in detections
    ]
    for detection, solved_network in zip(detections, trace.sources, strict=False):
        candidates = set(
            zip(solved_network.parts, map(tuple, solved_network.positions), strict=True)
        )
        assert set(detection.parts.items()) <= candidates


def test_plot_heat_map_peak_is_on_object(trace, ax):
    heat_map_image = plots.plot_heat_map(SCENE.image, trace, ax, filtered=False).images[-1]
    density, (left, right, bottom, top) = heat_map_image.get_array(), heat_map_image.get_extent()
    row, column = np.add(np.unravel_index(density.argmax(), density.shape), 0.5) / density.shape
    peak = left + column * (right - left), top + row * (bottom - top)
    centers = [np.reshape(annotation.box, (2, 2)).mean(axis=0) for annotation in SCENE.annotations]
    assert np.linalg.norm(np.subtract(centers, peak), axis=1).min() < 25


def render_density(trace, filtered):
    heat_map_image = plots.plot_heat_map(SCENE.image, trace, Figure().subplots(), filtered=filtered)
    return heat_map_image.images[-1].get_array()


def test_plot_heat_map_filter_removes_non_voters(even_voter_trace):
    (solved_network,) = even_voter_trace.networks
    masked_network = dataclasses.replace(
        solved_network, weights=solved_network.weights * solved_network.voters
    )
    expected = render_density(
        dataclasses.replace(even_voter_trace, sources=[masked_network]), False
    )
    assert np.allclose(render_density(even_voter_trace, True), expected)
    assert not np.allclose(render_density(even_voter_trace, False), expected)


def test_plot_heat_map_density_is_independent_of_object_size(trace):
    def make_network(center, size):
        votes = center + size * np.array([(-0.1, 0), (0.1, 0), (0, 0.1)])
        network = SimpleNamespace(peak_box=(0, 0, size, size))
        return Mock(network=network, votes=votes, weights=np.ones(3))

    sources = [make_network(np.array([100, 130]), 160), make_network(np.array([280, 130]), 40)]
    large_object_density, small_object_density = np.array_split(
        render_density(dataclasses.replace(trace, sources=sources), False), 2, 1
    )
    assert small_object_density.max() == pytest.approx(large_object_density.max(), rel=0.15)


def test_plot_votes_arrows_end_at_votes(even_voter_trace, ax):
    (solved_network,) = even_voter_trace.networks
    non_voters, arrows, _, votes = plots.plot_votes(SCENE.image, even_voter_trace, ax).collections
    assert len(non_voters.get_offsets()) == (solved_network.parts % 2).sum()
    arrow_tips = np.column_stack([arrows.X + arrows.U, arrows.Y + arrows.V])
    assert arrow_tips == pytest.approx(solved_network.votes[solved_network.parts % 2 == 0])
    assert np.allclose(votes.get_offsets(), arrow_tips)
    assert plots.plot_votes(SCENE.image, solved_network, ax, part=1).collections[-3].N == 0


def test_plot_found_parts_omits_missing_part(detector, trace, ax):
    top_detection = trace.detections[0]
    parts = dict(list(top_detection.parts.items())[1:])
    plots.plot_found_parts(
        SCENE.image, [dataclasses.replace(top_detection, parts=parts)], detector, ax
    )
    assert [ellipse.center for ellipse in ax.patches] == list(parts.values())
    edges = detector.part_graph("cart", top_detection.view).subgraph(parts).edges
    assert len(ax.collections[0].get_segments()) == len(edges)


def render_axes(plot):
    """Return the pixels of a figure that axes fill, at the resolution of `SCENE`."""
    height, width = SCENE.image.shape[:2]
    figure = Figure((width / 96, height / 96), 96)
    plot(figure.add_axes((0, 0, 1, 1), frame_on=False))
    figure.savefig(buffer := io.BytesIO(), format="rgba")
    return np.frombuffer(buffer.getvalue(), np.uint8).reshape(height, width, 4)[..., :3]


def test_plot_detections_draws_literal_label_box_and_parts():
    detection = semx.Detection(INVALID_MATHTEXT, 0.5, (100, 80, 250, 200), parts={0: (150, 120)})
    pixels = render_axes(lambda ax: plots.plot_detections(SCENE.image, [detection], ax))
    is_orange = (pixels == (230, 159, 0)).all(axis=-1)
    assert is_orange[150, [99, 250]].all()
    assert is_orange[120, 150]
    assert 0.3 < is_orange[65:77, 100:180].mean() < 0.9


def test_plot_detections_small_objects_stay_visible():
    corners = [(x, y) for x in range(60, 200, 24) for y in range(60, 200, 24)]
    detections = [
        semx.Detection(
            "car", 0.9, (x, y, x + 14, y + 14), parts={0: (x + 4, y + 7), 1: (x + 9, y + 7)}
        )
        for x, y in corners
    ]
    pixels = render_axes(lambda ax: plots.plot_detections(SCENE.image, detections, ax))
    plain_pixels = render_axes(lambda ax: plots.plot_detections(SCENE.image, [], ax))
    is_changed = (pixels != plain_pixels).any(axis=-1)
    for x, y in corners:
        assert is_changed[y - 2 : y + 16, x - 2 : x + 16].any()
        assert not is_changed[y + 1 : y + 13, x + 1 : x + 13].any()


def test_plot_explanation_shows_objects_and_extra_centers(detector, trace):
    figure = plots.plot_explanation(SCENE.image, trace, detector, Figure())
    heights = [bar.get_height() for bar in figure.axes[5].patches]
    assert heights == [detection.score for detection in trace.detections[:5]]
    assert len(figure.axes[2].lines) == 2
    (left, right), (bottom, top) = figure.axes[2].get_xlim(), figure.axes[2].get_ylim()
    for x0, y0, x1, y1 in (detection.box for detection in trace.detections[:2]):
        assert left <= x0 < x1 <= right
        assert top <= y0 < y1 <= bottom


def test_compute_zoom_region_crowd_keeps_neighbors_of_top_box():
    boxes = [(100, 100, 110, 110), (85, 110, 95, 120), (300, 100, 310, 110)]
    assert _compute_zoom_region(boxes) == (85, 100, 110, 120)


def test_plot_explanation_unknown_part_raises(detector, trace):
    with pytest.raises(InvalidOptionError, match=r"part must be .* got 99"):
        plots.plot_explanation(SCENE.image, trace, detector, Figure(), part=99)
