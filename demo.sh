#!/usr/bin/env bash
# Run the demo, installing what it needs first. Arguments are passed on: see ./demo.sh --help.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/environment.sh"

use_environment
exec "$python" -m monai_gpu demo "$@"
