#!/bin/busybox sh
# shellcheck shell=dash
# job [NUMBER]: a CI job. It unpacks sources onto the scratch disk, compiles a program and checks it, fills
# about 60 MiB with a Python table, and deletes it all. It prints a sum of the table, which depends on NUMBER.
set -eu
export PATH=/usr/bin TMPDIR=/work/job
mkdir /work/job
cd /work/job
/bin/busybox tar -xf /sources.tar
gcc -O1 -static -o zpipe zpipe.c -Ltree -lz
./zpipe <tree/libz.a >packed
python3 -B - "${1-1}" <<'PYTHON'
import sys, zlib

library: bytes = open("tree/libz.a", "rb").read()
assert zlib.decompress(open("packed", "rb").read()) == library
number: int = int(sys.argv[1])
table: dict[int, tuple[int, bytes]] = {key: (key * number, library[key:key + 2048]) for key in range(28_000)}
print("passed", sum(product for product, _ in table.values()))
PYTHON
/bin/busybox sync
cd /
/bin/busybox rm -r /work/job
/bin/busybox sync
