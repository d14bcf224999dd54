// A library whose calls must work under the shim as without it. Its constructor runs before the shim's.

#include <assert.h>
#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void check(void) {
  // dlerror calls realloc, which the shim replaces.
  assert(!dlopen("libabsent.so", RTLD_NOW) && strstr(dlerror(), "libabsent.so"));
  assert(!strcmp(realloc(strdup("kept"), 1 << 20), "kept"));

  // Each of these has an older version, which would fail here.
  glob_t matches;
  assert(realpath("/tmp", NULL));
  assert(glob("dangling", 0, NULL, &matches) == 0);
}
