/* Keeps mpirun's control port off the network, in a job on one host.
 *
 * mpirun listens on every address, without authentication, and has no setting against that.
 * Outside a container the reaper rebinds that socket, with a call that Docker's seccomp profile refuses.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length) {
  if (getenv("MGPU_ONE_HOST") && !strcmp(program_invocation_short_name, "prterun")) {
    if (address.__sockaddr__->sa_family == AF_INET) {
      struct sockaddr_in own = *address.__sockaddr_in__;
      own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
      return syscall(SYS_bind, fd, &own, sizeof own);
    }
    if (address.__sockaddr__->sa_family == AF_INET6) {
      struct sockaddr_in6 own = *address.__sockaddr_in6__;
      own.sin6_addr = in6addr_loopback;
      return syscall(SYS_bind, fd, &own, sizeof own);
    }
  }
  return syscall(SYS_bind, fd, address.__sockaddr__, length);
}
