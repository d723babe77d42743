"""The files of dimension-reduced training: weight snapshots, and the basis made of them."""
