"""The loader's `state_dict`: what it holds, whether it fits, and how an epoch goes on from it."""
