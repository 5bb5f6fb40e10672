// Puts the simulator's startup folder back in front of PYTHONPATH, in every program that starts.
//
// Tests often give a child process a PYTHONPATH of their own, which would leave it without GPUs. This library is
// in LD_PRELOAD, so it runs before Python reads the variable. It uses libc alone, to cost other programs nothing.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void keep_startup_folder_first() {
  const char* folder = getenv("SIMCUDA_STARTUP");
  if (!folder) {
    return;
  }
  const char* path = getenv("PYTHONPATH");
  if (!path || !*path) {
    setenv("PYTHONPATH", folder, /*overwrite=*/1);
    return;
  }
  const size_t first_length = strcspn(path, ":");
  if (first_length == strlen(folder) && strncmp(path, folder, first_length) == 0) {
    return;
  }
  char* joined = nullptr;
  if (asprintf(&joined, "%s:%s", folder, path) >= 0) {
    setenv("PYTHONPATH", joined, /*overwrite=*/1);
    free(joined);
  }
}
