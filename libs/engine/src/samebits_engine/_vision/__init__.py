"""The vision tower of the Qwen3.5 and Qwen4 families, which turns an image's pixels into its tokens' embeddings."""
