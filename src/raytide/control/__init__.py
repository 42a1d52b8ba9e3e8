"""The one control loop, and the machinery that keeps its calls off it."""
