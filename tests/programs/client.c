/* A native writer with no Python in it, and no loader once it is linked statically.

   client update FILE        turns every byte into N, from the last block to the first
   client replace FILE SIZE  writes SIZE of them to FILE.tmp, and renames that while it is open
   client log FILE HOW       writes nine rows to a new FILE (- is stdout) by creat, append, both or pwrite,
                             says so on descriptor 3, and waits
   client count FILE KIND N  adds one to the number in FILE, N times, under a flock, posix or ofd lock */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static long checked(long result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static void fill_backwards(int file, long size) {
    char block[1000];
    memset(block, 'N', sizeof block);
    while ((size -= sizeof block) >= 0) checked(pwrite(file, block, sizeof block, size), "pwrite");
}

static void lock(int file, const char *kind, int type) {
    struct flock range = {.l_type = type, .l_start = 2, .l_len = 4};
    if (!strcmp(kind, "flock")) checked(flock(file, type == F_UNLCK ? LOCK_UN : LOCK_EX), kind);
    else checked(fcntl(file, strcmp(kind, "ofd") ? F_SETLKW : F_OFD_SETLKW, &range), kind);
}

int main(int count, char **words) {
    char text[4096] = "";
    int file;
    if (!strcmp(words[1], "update")) {
        file = checked(open(words[2], O_RDWR), "open");
        fill_backwards(file, lseek(file, 0, SEEK_END));
    } else if (!strcmp(words[1], "replace")) {
        snprintf(text, sizeof text, "%s.tmp", words[2]);
        file = checked(open(text, O_WRONLY | O_CREAT | O_TRUNC, 0644), "open");
        fill_backwards(file, atol(words[3]));
        checked(fsync(file), "fsync");
        checked(rename(text, words[2]), "rename");
    } else if (!strcmp(words[1], "log")) {
        int flags = !strcmp(words[3], "append") ? O_WRONLY | O_APPEND : O_RDWR | O_TRUNC;
        if (!strcmp(words[2], "-")) file = 1;
        else file = checked(strcmp(words[3], "creat") ? open(words[2], flags | O_CREAT, 0644) : creat(words[2], 0644), "open");
        for (int row = 0; row < 9; row++) {
            snprintf(text, sizeof text, "%d\n", row);
            if (strcmp(words[3], "pwrite")) checked(lseek(file, 0, SEEK_END), "lseek");
            checked(strcmp(words[3], "pwrite") ? write(file, text, 2) : pwrite(file, text, 2, 2 * row), "write");
        }
        dprintf(3, "written\n");
        pause();
    } else {
        file = checked(open(words[2], O_RDWR), "open");
        for (int turns = atoi(words[4]); turns > 0; turns--) {
            lock(file, words[3], F_WRLCK);
            checked(pread(file, text, 8, 0), "pread");
            usleep(2000);
            snprintf(text, sizeof text, "%8d", atoi(text) + 1);
            checked(pwrite(file, text, 8, 0), "pwrite");
            lock(file, words[3], F_UNLCK);
        }
    }
    checked(close(file), "close");
    return 0;
}
