// Connects to a loopback listener of its own, as many times as its argument says.
#include <err.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&at;
    socklen_t length = sizeof at;
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (argc != 2 || bind(server, address, length) || listen(server, 16) || getsockname(server, address, &length))
        err(1, "listen");
    // A reset leaves nothing in TIME_WAIT, which would slow the later rounds.
    struct linger reset = {.l_onoff = 1};
    for (int left = atoi(argv[1]); left > 0; left--) {
        int client = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(client, address, length)) err(1, "connect");
        int accepted = accept(server, NULL, NULL);
        setsockopt(accepted, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
        close(accepted);
        close(client);
    }
}
