/* Preloaded into user-mode Linux, whose buffer for a process's vector registers is too small for a processor with AMX.
 * The host takes them only whole, so the rest is filled in from what the process has now. */
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { LAST_PEEK = 3, GET_REGISTERS = 0x4204, SET_REGISTERS = 0x4205 };

long ptrace(int request, int process, void *address, void *data) {
    static char all[1 << 16];
    long word;
    if (request == SET_REGISTERS && (long)address == NT_X86_XSTATE) {
        struct iovec *given = data, whole = {all, sizeof all};
        if (syscall(SYS_ptrace, GET_REGISTERS, process, address, &whole) < 0)
            return -1;
        memcpy(all, given->iov_base, given->iov_len < whole.iov_len ? given->iov_len : whole.iov_len);
        return syscall(SYS_ptrace, request, process, address, &whole);
    }
    if (request > 0 && request <= LAST_PEEK) { /* libc returns the word that the kernel stores */
        errno = 0;
        return syscall(SYS_ptrace, request, process, address, &word) < 0 ? -1 : word;
    }
    return syscall(SYS_ptrace, request, process, address, data);
}
