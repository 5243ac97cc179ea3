"""One function per system call, which makes a mount behave like a disk. The patches and the supervisor both end here.

Each takes real paths, and usually `native`, which makes the same call in the caller's own words.
"""

from ..base import system
from . import closing as closing
from . import copying as copying
from . import endpoints as endpoints
from . import file_objects as file_objects
from . import links as links
from . import locking as locking
from . import looking as looking
from . import mapping as mapping
from . import metadata as metadata
from . import opening as opening
from . import reading as reading
from . import removing as removing
from . import renaming as renaming
from . import spawning as spawning
from . import streaming as streaming

system.import_the_rest()
