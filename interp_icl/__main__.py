"""``python -m interp_icl`` is ``interp-icl``, in the form that launchers take."""

from interp_icl.cli.app import main

main()
