#!/bin/sh
# Runs the scripts that arrive on standard input, one to a line. Both directions are in base64.
echo "@ready"
while read -r script; do
    [ -n "$script" ] || continue
    echo "$script" | base64 -d >/run/script
    sh -e /run/script </dev/null >/run/stdout 2>/run/stderr
    echo "@done $? $(base64 -w 0 /run/stdout) $(base64 -w 0 /run/stderr) ."
done
