"""The report page: one HTML file that needs no network."""

from curv._page.entry import write_page

__all__ = ["write_page"]
