#!/bin/busybox sh
# shellcheck shell=dash
# A CI job: unpacks sources onto the scratch disk, compiles a program and checks it, runs Python, and
# deletes it all.
set -eu
export PATH=/usr/bin TMPDIR=/work/job
mkdir /work/job
cd /work/job
/bin/busybox tar -xf /sources.tar
gcc -O1 -static -o zpipe zpipe.c -Ltree -lz
./zpipe <tree/libz.a >packed
python3 -B - <<'PYTHON'
import hashlib, json, pathlib, py_compile, zlib

library = pathlib.Path("tree/libz.a").read_bytes()
assert zlib.decompress(pathlib.Path("packed").read_bytes()) == library
py_compile.compile(json.__file__, "json.pyc", doraise=True)
print("passed", hashlib.md5(library).hexdigest())
PYTHON
/bin/busybox sync
cd /
/bin/busybox rm -r /work/job
/bin/busybox sync
