project = "celery-tenancy"
exclude_patterns = ["_build"]
html_theme_options = {"page_width": "1100px"}
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_default_options = {"undoc-members": True}
