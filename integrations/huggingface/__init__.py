"""What Stepwell knows of the interfaces of transformers and sentence-transformers."""
