"""chart.py RESULTS CHART.svg: draws what speed.py measured, and prints it as a table."""

import json
import sys
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

STOCK = "llama.cpp"
OURS = "llama.cpp with Tilefold"
TESTS = {"prompt": "Prompt of 512 tokens", "decode": "Decoding"}

# Tokens per second, by model, engine and test.
Speeds = dict[str, dict[str, dict[str, float]]]

WIDTH, LABELS, PANEL, BAR, TOP = 880, 200, 335, 15, 118
STYLE = """
text{font:13px -apple-system,"Segoe UI",Inter,Helvetica,Arial,sans-serif;fill:#1f2328}
.title{font-size:18px;font-weight:600}.strong{font-weight:600}.muted{fill:#636c76}
.card{fill:#fff;stroke:#d0d7de}.ours{fill:#1f77d0}.stock{fill:#8b949e}.rival{fill:#e8912d}
@media(prefers-color-scheme:dark){text{fill:#e6edf3}.muted{fill:#9198a1}
.card{fill:#0d1117;stroke:#30363d}.ours{fill:#4493f8}}
"""


def medians(results: dict[str, Any]) -> Speeds:
    return {
        model: {
            name: {test: median(runs[test]) for test in TESTS} for name, runs in engines.items()
        }
        for model, engines in results["models"].items()
    }


def gain(engines: dict[str, dict[str, list[float]]], test: str) -> str:
    """Our speed over the best other engine's in the same round: the median, and the range."""
    others = zip(*(runs[test] for name, runs in engines.items() if name != OURS), strict=True)
    ratios = [ours / max(theirs) for ours, theirs in zip(engines[OURS][test], others, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def table(results: dict[str, Any]) -> str:
    """Markdown, with each engine's speeds as "prompt / decode"."""
    speeds = medians(results)
    names = [*next(iter(speeds.values())), "Gain on prompts", "Gain in decoding"]
    lines = [f"| File | {' | '.join(names)} |", "|---|" + "--:|" * len(names)]
    for model, engines in speeds.items():
        cells = [" / ".join(f"{runs[test]:.0f}" for test in TESTS) for runs in engines.values()]
        cells += [gain(results["models"][model], test) for test in TESTS]
        lines.append(f"| {model} | {' | '.join(cells)} |")
    return "\n".join(lines)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(words)}</text>'


def bar(x: float, y: float, length: float, engine: str) -> str:
    style = {OURS: "ours", STOCK: "stock"}.get(engine, "rival")
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR - 3}" class="{style}"/>'
    )


def draw(speeds: Speeds, setting: dict[str, Any]) -> str:
    names = list(next(iter(speeds.values())))
    band = BAR * len(names) + 12
    height = TOP + band * len(speeds) + 8
    caption = f"{setting['machine']}, {setting['threads']} threads. Each file has its own scale."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'role="img"><title>Tokens per second in llama.cpp</title><style>{STYLE}</style>',
        f'<rect x="0.5" y="0.5" rx="8" width="{WIDTH - 1}" height="{height - 1}" class="card"/>',
        text(24, 32, "Tokens per second, by llama-bench", "title"),
        text(24, 54, caption, "muted"),
    ]
    for i, name in enumerate(names):
        parts += [bar(24 + 140 * i, 68, BAR - 3, name), text(42 + 140 * i, 78, name)]
    for i, heading in enumerate(TESTS.values()):
        parts.append(text(LABELS + PANEL * i, TOP - 10, heading, "strong"))
    for row, (model, engines) in enumerate(speeds.items()):
        top = TOP + band * row
        parts.append(text(24, top + band / 2 - 3, model))
        for column, test in enumerate(TESTS):
            left = LABELS + PANEL * column
            scale = (PANEL - 105) / max(runs[test] for runs in engines.values())
            for i, (name, runs) in enumerate(engines.items()):
                label, style = f"{runs[test]:.0f}", "muted"
                if name == OURS:
                    label, style = (
                        f"{label} ({runs[test] / engines[STOCK][test]:.1f}\u00d7)",
                        "strong",
                    )
                length, y = runs[test] * scale, top + BAR * i
                parts += [bar(left, y, length, name), text(left + length + 5, y + 11, label, style)]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    results = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(draw(medians(results), results["setting"]), encoding="utf-8")
    print(table(results))


if __name__ == "__main__":
    main()
