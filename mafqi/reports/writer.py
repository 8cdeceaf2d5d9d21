"""Writes the report's files, and never replaces or deletes one that it did not write."""

import base64
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

import jinja2
import matplotlib

from mafqi import __version__
from mafqi.config.parsing import expand_home
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.reports import figures, metrics, scorecard, stats, tables
from mafqi.reports.results import Result, load_results, sanitize_text
from mafqi.reports.scorecard import Scorecard, build_scorecards
from mafqi.runs import files
from mafqi.runs.files import PathLike

_DPI = 200
_PAGE = "report.html"
_FIGURE_NAMES = ("scorecard", "curves", "curves-time", "iqm", "improvement")
_FIGURE_STEMS = [f"figures/{prefix}{name}" for prefix, name in product(("", "return-"), _FIGURE_NAMES)]
# How the tables began before reports kept a manifest of their files.
_UNLISTED_TABLE_HEADERS: dict[str, bytes | tuple[bytes, ...]] = {
    "results.csv": b"env,algo,seed,status,env_steps,return_mean,return_ci95,regret,normalized_regret,q_rmse,",
    "summary.csv": b"row,column,metric,seeds,median,iqm,iqm_low,iqm_high,diverged,failed,unfinished",
    "scorecard.md": (
        b"Median normalized regret (0 is optimal, 1 is chance) over",
        b"Median return (higher is",
    ),
}


def report(
    path: PathLike,
    *,
    out: PathLike | None = None,
    metric: str | None = None,
    direction: str | None = None,
    labels: Mapping[str, str] | None = None,
    order: Sequence[str] = (),
    quiet: bool = True,
) -> Path:
    """Report on every run under `path`, in that directory or in `out`. Returns the path of the page.

    `metric` is a column of progress.csv, and `direction` ("min" or "max") says which end is better.
    `labels` renames rows and columns, and those in `order` come first.
    """
    run_root, output_directory = Path(expand_home(path)), Path(expand_home(path if out is None else out))
    results = load_results(run_root)
    logged = list(dict.fromkeys(name for result in results for row in result.history[-1:] for name in row))
    if metric is not None and metric not in logged:
        raise (
            make_unknown_error("metric", metric, logged)
            if logged
            else InputError("No run has logged a metric yet.")
        )
    if direction is not None and (metric is None or direction not in ("min", "max")):
        raise InputError(f"--direction must be min or max, and needs --metric. Got {direction!r}.")
    chosen_metric = metrics.get_metric(metric, direction) if metric else None
    cards = build_scorecards(results, chosen_metric, labels, [order] if isinstance(order, str) else order)
    info_columns = [name for name in logged if name == "success_rate" or name.startswith("info/")]
    contents: dict[str, bytes] = {}
    sections = [(card, _render_figures(card, contents)) for card in cards]
    texts = {
        _PAGE: _render_page(run_root.resolve().name, results, sections, info_columns),
        "results.csv": tables.format_results_csv(results, [*info_columns, *filter(None, [metric])]),
        "summary.csv": tables.format_summary_csv(cards),
        "scorecard.md": tables.format_markdown(cards),
        "table.tex": tables.format_latex(cards),
    }
    _write_files(output_directory, contents | {name: sanitize_text(t).encode() for name, t in texts.items()})
    if not quiet:
        paths = (sanitize_text(str(output_directory / name)) for name in [*texts, "figures"])
        print(_format_statuses(results), *paths, sep="\n  ")
    return output_directory / _PAGE


def _format_statuses(results: list[Result]) -> str:
    counts = Counter(result.status for result in results).most_common()
    return f"{len(results):,} run{'s' * (len(results) > 1)}: {', '.join(f'{n:,} {s}' for s, n in counts)}."


def _render_page(
    title: str,
    results: list[Result],
    sections: list[tuple[Scorecard, dict[str, tuple[str, int]]]],
    info_columns: list[str],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": metrics.format_number, "estimate": metrics.format_estimate}
    environment.globals |= {
        "get_shade": figures.get_shade,
        "scorecard": scorecard,
        "stats": stats,
        "zip": zip,
    }
    return environment.get_template("report.html.jinja").render(
        title=title,
        status_text=_format_statuses(results),
        versions=Counter(result.version for result in results if result.version),
        sections=sections,
        info_columns=info_columns,
        problem_runs=[result for result in results if result.status != "finished"],
        version=__version__,
    )


def _render_figures(card: Scorecard, contents: dict[str, bytes]) -> dict[str, tuple[str, int]]:
    """Add each figure's PNG and PDF to `contents`. Returns each PNG in base 64, with its CSS width."""
    images = {}
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the tables show such names
        for name, figure in figures.draw_figures(card):
            stem, png, pdf = (
                f"figures/{'' if card.has_games else 'return-'}{name}",
                io.BytesIO(),
                io.BytesIO(),
            )
            figure.savefig(png, format="png", dpi=_DPI)
            figure.set_layout_engine("none")  # the layout is done, and is most of the cost
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            contents |= {f"{stem}.png": png.getvalue(), f"{stem}.pdf": pdf.getvalue()}
            images[name] = base64.b64encode(png.getvalue()).decode(), round(figure.get_figwidth() * 120)
    return images


def _write_files(directory: Path, contents: dict[str, bytes]) -> None:
    """Write all files, or none if one of the paths holds a file of the user's."""
    unlisted = list(_find_unlisted_files(directory))
    for name in contents:
        if directory / name not in unlisted:
            files.check_replaceable(directory / name)
    for path in unlisted:
        with files.translate_write_errors(path):
            path.unlink()
    for name, content in contents.items():
        with files.replace_own_file(directory / name) as temporary:
            temporary.write_bytes(content)
    for stem, suffix in product(_FIGURE_STEMS, (".png", ".pdf")):
        if stem + suffix not in contents:
            files.remove_own_file(directory / (stem + suffix))


def _find_unlisted_files(directory: Path) -> Iterator[Path]:
    """The files of a report from before the manifest, recognized by their contents."""

    def read_file(name: str) -> bytes:
        path = directory / name
        with files.translate_read_errors(path):
            return path.read_bytes() if path.is_file() and not path.is_symlink() else b""

    page = read_file(_PAGE)
    if b'<p class="faint">Made by mafqi ' not in page:
        return
    yield from (
        directory / name
        for name, start in _UNLISTED_TABLE_HEADERS.items()
        if read_file(name).startswith(start)
    )
    for stem in _FIGURE_STEMS:
        png, pdf = read_file(f"{stem}.png"), read_file(f"{stem}.pdf")
        # The page embeds every figure but the scorecard. Matplotlib dates a PDF unless told not to.
        is_own_pdf = b"/Producer (Matplotlib" in pdf and b"/CreationDate" not in pdf
        if is_own_pdf:
            yield directory / f"{stem}.pdf"
        if png and (base64.b64encode(png) in page or (is_own_pdf and _is_same_figure(stem, png, pdf))):
            yield directory / f"{stem}.png"
    yield directory / _PAGE


def _is_same_figure(stem: str, png: bytes, pdf: bytes) -> bool:
    """Whether `png` is Matplotlib's rendering of a scorecard with the page size of `pdf`."""
    box = re.search(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+) \]", pdf)
    pixels = [int.from_bytes(png[offset : offset + 4]) for offset in (16, 20)]
    is_same_size = box and all(
        abs(float(p) * _DPI / 72 - n) < 2 for p, n in zip(box.groups(), pixels, strict=True)
    )
    return stem.endswith("scorecard") and bool(is_same_size) and b"Matplotlib" in png[:200]
