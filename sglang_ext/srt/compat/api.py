"""The installed release's names: those that all releases share, and its own."""

from sglang_ext.srt.compat import installed
from sglang_ext.srt.compat.common import *

if installed() == "0.5.23":
    from sglang_ext.srt.compat.v0_5_23 import *
else:
    from sglang_ext.srt.compat.v1_0_1 import *
