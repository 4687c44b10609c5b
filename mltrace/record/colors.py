"""The colours of arms, in reports and in MLflow. Each shows on a white and on a dark page."""

import colorsys

# No arm has this colour. In MLflow it marks the runs that are not ok.
GREY = "#8c959f"
_FIRST = (
    *("#2f81d6", "#f0810f", "#2ca04a", "#e0474c", "#9d70d6"),
    *("#17b0c4", "#e377c2", "#b0a800", "#a9714b"),
)
# Steps of this size round the colour wheel never come back to the same hue.
_GOLDEN_RATIO = 0.618034


def arm_color(number: int) -> str:
    """Return the colour of the arm at this position, from 0. No two arms get the same."""
    if number < len(_FIRST):
        return _FIRST[number]
    lightness = (0.68, 0.38)[number % 2]
    channels = colorsys.hls_to_rgb(number * _GOLDEN_RATIO % 1, lightness, 0.6)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
