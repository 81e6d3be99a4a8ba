"""The ``celery`` command as if the package were not installed. Its entry point would load it into every worker."""

import sys

from celery.__main__ import main

if __name__ == "__main__":
    # Importing it now fails, which Celery tolerates in a plugin.
    sys.modules["celery_tenancy"] = None
    main()
