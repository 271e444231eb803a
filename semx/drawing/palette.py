"""The colors that plots and drawings share. Inference plots import them without OpenCV."""

# The Okabe-Ito palette, which is distinguishable under common color vision deficiencies.
PALETTE = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#0072B2", "#D55E00", "#CC79A7")
