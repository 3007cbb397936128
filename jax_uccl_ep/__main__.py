"""`python -m jax_uccl_ep` is the same as `jax-uccl-ep`."""

import sys

from jax_uccl_ep._cli.main import main

sys.exit(main())
