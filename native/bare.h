/* What the helper needs in place of a libc: its entry point, system calls and a few strings. */

#if defined(__x86_64__)
enum { READ = 0, WRITE = 1, SIGPROCMASK = 14, SETITIMER = 38, SOCKET = 41, CONNECT = 42,
       EXECVE = 59, WAIT4 = 61, SIGTIMEDWAIT = 128, EXIT = 231, PPOLL = 271, PREAD = 17,
       CHDIR = 80, UMASK = 95, CAPSET = 126, CHROOT = 161, GETDENTS = 217, OPENAT = 257,
       MKDIRAT = 258, UNLINKAT = 263, RENAMEAT = 264 };

static long call(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10)
                     : "rcx", "r11", "memory");
    return number;
}
__asm__(".globl _start\n_start: mov %rsp, %rdi\ncall begin");
#elif defined(__aarch64__)
enum { READ = 63, WRITE = 64, SIGPROCMASK = 135, SETITIMER = 103, SOCKET = 198, CONNECT = 203,
       EXECVE = 221, WAIT4 = 260, SIGTIMEDWAIT = 137, EXIT = 94, PPOLL = 73, PREAD = 67,
       CHDIR = 49, UMASK = 166, CAPSET = 91, CHROOT = 51, GETDENTS = 61, OPENAT = 56,
       MKDIRAT = 34, UNLINKAT = 35, RENAMEAT = 38 };

static long call(long number, long a, long b, long c, long d) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
                  x2 __asm__("x2") = c, x3 __asm__("x3") = d;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
}
__asm__(".globl _start\n_start: mov x0, sp\nbl begin");
#else
#error "x86-64 and AArch64 only"
#endif

static long length(const char *text) {
    long count = 0;
    while (text[count]) count++;
    return count;
}

static int starts_with(const char *text, const char *start) {
    while (*start)
        if (*text++ != *start++) return 0;
    return 1;
}

static int fail(const char *why, int status) {
    call(WRITE, 2, (long)why, length(why), 0);
    return status;
}
