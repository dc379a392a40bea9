"""Blanks the build machine's folders in a library whose device code nvlink has linked.

nvlink keeps its options as text in a note, and nvcc always passes it the toolkit's folders. Nothing
reads that text, and no byte moves.
"""

import pathlib
import re
import sys

_FOLDERS = re.compile(rb"(-arch sm_\w+ [ -~]*?)(-L [^\0]*?)(?= -cpu-arch |\0)")

if __name__ == "__main__":
    library = pathlib.Path(sys.argv[1])
    blanked = _FOLDERS.sub(lambda found: found[1] + b" " * len(found[2]), library.read_bytes())
    library.write_bytes(blanked)
