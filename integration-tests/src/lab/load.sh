#!/bin/sh
# load MODULE...: loads each module that is not in the kernel yet, after those that it depends on.
set -e
for module in "$@"; do
    [ -e "/modules/$module.needs" ] || { echo "load: there is no $module" >&2; exit 1; }
    if [ -e "/modules/$module.ko" ] && [ ! -e "/sys/module/$(echo "$module" | tr - _)/initstate" ]; then
        xargs load <"/modules/$module.needs"
        insmod "/modules/$module.ko"
    fi
done
