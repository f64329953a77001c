"""One file per algorithm, over an on-policy and an off-policy base."""
