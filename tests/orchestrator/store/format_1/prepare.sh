[ -e "$1/checkpoint" ] || { echo first > "$1/checkpoint"; exit 1; }
