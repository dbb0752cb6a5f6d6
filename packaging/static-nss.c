// Linked into the static binary by scripts/release. A static glibc would still load the modules
// that /etc/nsswitch.conf names, and crashes in some, systemd's among them. This keeps it to the
// sources that it has built in.
#include <nss.h>

__attribute__((constructor)) static void use_built_in_sources(void) {
  __nss_configure_lookup("passwd", "files");
  __nss_configure_lookup("hosts", "files dns");
}
