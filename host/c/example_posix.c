/* Sends each argument to the daemon as a request, and prints the replies and events.
 *
 *     cc -std=c99 -o pdaf-host example_posix.c pdaf_host.c
 *     ./pdaf-host /dev/ttyUSB0 "MODE auto" focus "upload profile profile.json" STATUS
 *
 * `focus` triggers a cycle and waits for its end, and `upload KIND FILE` sends a file.
 * The exit status is 0, 1 for a refused request or failed cycle, or 2 for a link that is down. */
#define _DEFAULT_SOURCE

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#include "pdaf_host.h"

static pdaf_host host;
static int port;

static void exit_with_error(const char *subject) {
    perror(subject);
    exit(2);
}

static uint32_t get_time_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint32_t)now.tv_sec * 1000u + (uint32_t)(now.tv_nsec / 1000000);
}

static void write_port(void *context, const char *bytes, size_t count) {
    (void)context;
    if (write(port, bytes, count) < 0) exit_with_error("write");
}

static void print_event(void *context, const char *text) {
    (void)context;
    printf("EVT %s\n", text);
}

static void read_port(void) {
    char bytes[64];
    struct pollfd descriptor = {.fd = port, .events = POLLIN};
    if (poll(&descriptor, 1, 5) <= 0) return;
    ssize_t count = read(port, bytes, sizeof bytes);
    if (count <= 0) exit_with_error("read");
    pdaf_receive_bytes(&host, bytes, (size_t)count);
}

/* Returns the text of an OK reply, and exits otherwise. */
static const char *wait_for_reply(pdaf_result result) {
    while (result == PDAF_PENDING) {
        read_port();
        result = pdaf_poll(&host, get_time_ms());
    }
    if (result == PDAF_OK) return pdaf_get_reply(&host);
    if (result == PDAF_REFUSED) {
        printf("ERR %s\n", pdaf_get_reply(&host));
        exit(1);
    }
    fputs(result == PDAF_TIMEOUT ? "the link is down\n" : "the request is not valid\n", stderr);
    exit(2);
}

static const char *send_request(const char *text) {
    return wait_for_reply(pdaf_send_request(&host, text, PDAF_TIMEOUT_MS, get_time_ms()));
}

static void run_focus_cycle(void) {
    char state[16] = "";
    int32_t millidioptres = 0;
    send_request("TRIGGER");
    do {
        read_port();
        pdaf_get_text(send_request("STATUS"), "state", state, sizeof state);
    } while (strcmp(state, "scanning") == 0);
    pdaf_get_thousandths(pdaf_get_reply(&host), "dioptres", 0, &millidioptres);
    printf("%s at %" PRId32 " millidioptres\n", state, millidioptres);
    if (strcmp(state, "focused") != 0) exit(1);
}

static void upload_file(const char *kind, const char *path) {
    uint8_t chunk[PDAF_MAX_UPLOAD_CHUNK_BYTES];
    char request[64];
    uint32_t crc = 0, size = 0, offset = 0;
    size_t count;
    FILE *file = fopen(path, "rb");
    if (!file) exit_with_error(path);
    for (; (count = fread(chunk, 1, sizeof chunk, file)); size += (uint32_t)count) {
        crc = pdaf_update_crc32(crc, chunk, count);
    }
    snprintf(request, sizeof request, "UPLOAD begin %s %" PRIu32 " %08" PRIX32, kind, size, crc);
    const char *reply = send_request(request);
    while (pdaf_get_unsigned(reply, "offset", &offset) && offset < size) {
        fseek(file, (long)offset, SEEK_SET);
        count = fread(chunk, 1, sizeof chunk, file);
        reply = wait_for_reply(
            pdaf_send_upload_chunk(&host, offset, chunk, count, PDAF_TIMEOUT_MS, get_time_ms()));
    }
    fclose(file);
    printf("OK %s\n", send_request("UPLOAD commit"));
}

int main(int argc, char **argv) {
    struct termios settings;
    if (argc < 2) {
        fputs("usage: pdaf-host PORT [REQUEST | focus | \"upload KIND FILE\"]...\n", stderr);
        return 2;
    }
    if ((port = open(argv[1], O_RDWR | O_NOCTTY)) < 0 || tcgetattr(port, &settings) != 0) {
        exit_with_error(argv[1]);
    }
    cfmakeraw(&settings);
    cfsetspeed(&settings, B115200);
    if (tcsetattr(port, TCSANOW, &settings) != 0) exit_with_error(argv[1]);

    pdaf_init(&host, (pdaf_callbacks){write_port, print_event, NULL});
    host.max_attempts = 200; /* 30 s in all, which also covers the deferred requests */
    printf("OK %s\n", send_request("ID"));
    for (int i = 2; i < argc; i++) {
        char kind[8];
        int path_offset = 0;
        if (strcmp(argv[i], "focus") == 0) {
            run_focus_cycle();
        } else if (sscanf(argv[i], "upload %7s %n", kind, &path_offset) == 1 && path_offset) {
            upload_file(kind, argv[i] + path_offset);
        } else {
            printf("OK %s\n", send_request(argv[i]));
        }
    }
    printf("retries=%" PRIu32 "\n", host.retry_count);
    return 0;
}
