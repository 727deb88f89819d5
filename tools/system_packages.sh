#!/bin/sh
# Installs what pip cannot, if it is missing. Without the right to, it stops with the line to run.
# Usage: system_packages.sh java|venv|compiler|tshark|tcpdump|chromium|npm|nats|mosquitto|mosquitto_clients|ip|nft|ethtool
set -eu
PATH="$PATH:/usr/sbin"

has() { command -v "$1" >/dev/null 2>&1; }

has_java() {
    # Spark prefers JAVA_HOME to the PATH, so that is the one to check.
    major=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p')
    [ "${major:-0}" -ge 17 ]
}
has_venv() { "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null; }
has_compiler() {
    has cc && [ -e "$("${PYTHON:-python3}" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]
}
has_nats() { has nats-server; }
has_tshark() { has tshark; }
has_tcpdump() { has tcpdump; }
has_chromium() { has chromium || has chromium-browser || has google-chrome; }
has_mosquitto() { has mosquitto; }
has_mosquitto_clients() { has mosquitto_pub && has mosquitto_sub; }
has_npm() { has npm; }
has_ip() { has ip; }
has_nft() { has nft; }
has_ethtool() { has ethtool; }

wanted=$1
"has_$wanted" && exit 0

case $wanted in
    java) title="Java 17 or newer" apt=openjdk-17-jre-headless dnf=java-21-openjdk-headless
          pacman=jre21-openjdk-headless apk=openjdk21-jre-headless brew="--cask temurin@21" ;;
    venv) title="Python's venv module" apt=python3-venv dnf=python3 pacman=python apk=python3 brew=python ;;
    compiler) title="A C compiler with Python's headers" apt="gcc python3-dev" dnf="gcc python3-devel" pacman=gcc
              apk="gcc musl-dev python3-dev" brew=gcc ;;
    nats) title=nats-server apt=nats-server dnf=nats-server pacman=nats-server apk=nats-server brew=nats-server ;;
    tshark) title=tshark apt=tshark dnf=wireshark-cli pacman=wireshark-cli apk=tshark brew=wireshark ;;
    ip) title=iproute2 apt=iproute2 dnf=iproute pacman=iproute2 apk=iproute2 brew=iproute2 ;;
    nft) title=nftables apt=nftables dnf=nftables pacman=nftables apk=nftables brew=nftables ;;
    chromium) title=Chromium apt="--no-install-recommends chromium" dnf=chromium pacman=chromium apk=chromium
              brew="--cask chromium" ;;
    mosquitto_clients) title=mosquitto_pub apt=mosquitto-clients dnf=mosquitto pacman=mosquitto
                       apk=mosquitto-clients brew=mosquitto ;;
    npm) title=npm apt="--no-install-recommends npm" dnf=npm pacman=npm apk=npm brew=node ;;
    mosquitto | ethtool | tcpdump) title=$wanted apt=$wanted dnf=$wanted pacman=$wanted apk=$wanted brew=$wanted ;;
esac

if [ "$wanted" = java ] && [ -n "${JAVA_HOME:-}" ]; then
    echo "JAVA_HOME ($JAVA_HOME) does not hold $title. Point it at one that does, or run: unset JAVA_HOME" >&2
    exit 1
fi

sudo=$([ "$(id -u)" = 0 ] || echo "sudo ")
if has apt-get; then
    line="${sudo}apt-get update && ${sudo}env DEBIAN_FRONTEND=noninteractive apt-get install -y $apt"
    # Each release of Debian and Ubuntu has either Java 17 or 21.
    [ "$wanted" != java ] || line="$line || ${sudo}apt-get install -y openjdk-21-jre-headless"
elif has dnf; then line="${sudo}dnf install -y $dnf"
elif has pacman; then line="${sudo}pacman -S --noconfirm $pacman"
elif has apk; then line="${sudo}apk add $apk"
elif has brew; then line="brew install $brew" sudo=
else
    echo "$title is missing. Install it with this system's package manager, and run make again." >&2
    exit 1
fi

if [ -z "$sudo" ] || sudo -n true 2>/dev/null; then
    echo "Installing $title: $line" >&2
    DEBIAN_FRONTEND=noninteractive sh -c "$line" || true
    "has_$wanted" && exit 0
fi
printf '%s is missing. Run this, and then make again:\n  %s\n' "$title" "$line" >&2
exit 1
