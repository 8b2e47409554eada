"""A folder on disk or behind a URL, and the listing of sources in it, with no pool."""

import os

import fsspec

from shmloader.workers.listing.files import Search
from shmloader.workers.listing.source import list_files


class Place:
    def __init__(self, folder, scheme=""):
        self.folder, self.root = folder, f"{scheme}{folder}"
        self.files = fsspec.filesystem("memory" if scheme else "file")

    def put(self, *names, content=b"rows"):
        for name in names:
            self.files.makedirs(str((self.folder / name).parent), exist_ok=True)
            self.files.pipe_file(str(self.folder / name), content)

    def remove(self, name):
        self.files.rm_file(str(self.folder / name))

    def list(self, *paths, **settings):
        """The files of a source with these paths and settings, relative to the folder."""
        given = [f"{self.root}/{path}".rstrip("/") for path in paths or [""]]
        listing = list_files(given, Search("/", b"", **settings))
        return [os.fsdecode(file.path).partition(f"{self.folder}/")[2] for file in listing.files]
