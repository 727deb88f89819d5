from pubsub_udp.cli.main import main

main()
