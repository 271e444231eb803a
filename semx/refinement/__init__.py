"""Box refinement by a small, class-agnostic network on DINOv2 tokens, part evidence and pixels."""
