"""Retrieval figures as text, alike in a terminal and on a page."""


def format_comparison_rows(before: dict[str, float], after: dict[str, float]) -> list[list[str]]:
    """Each figure's name, its two values and the change."""
    return [
        [name, f"{before[name]:.2f}", f"{value:.2f}", f"{value - before[name]:+.2f}"]
        for name, value in after.items()
    ]
