"""Files in buckets, on web servers and on the Hugging Face Hub, through fsspec."""
