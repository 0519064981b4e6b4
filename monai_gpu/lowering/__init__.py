"""From MONAI transforms to ops and history records. The only code that reads MONAI's internals."""
