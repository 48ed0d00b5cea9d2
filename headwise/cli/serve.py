"""headwise serve"""

import socket
from pathlib import Path

from headwise.cli.loading import create_run_arg_parser, load_parser
from headwise.system.errors import HeadwiseError


def run_serve(argv: list[str]) -> None:
    arg_parser = create_run_arg_parser("serve", "Serve UDPipe's REST API, and a page to try it.")
    arg_parser.add_argument("run", metavar="RUN", help="multilingual, a directory, or a Hub id")
    arg_parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    arg_parser.add_argument("--port", type=int, default=8001, help="default: 8001; 0 is any")
    args = arg_parser.parse_args(argv)
    try:
        import uvicorn

        from headwise.server.app import MAX_REQUEST_SIZE, create_app
    except ModuleNotFoundError as error:
        raise HeadwiseError(
            f"serve needs {error.name}: pip install fastapi uvicorn python-multipart"
        ) from None

    is_ipv6 = ":" in args.host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((args.host, args.port), family=family)
    except (OSError, OverflowError) as error:
        raise HeadwiseError(f"cannot use --host {args.host} --port {args.port}: {error}.") from None
    with listener:
        parser = load_parser(args, args.run, processes=1)  # a fork would inherit the connections
        app = create_app(parser, model_name=Path(args.run).absolute().name)
        host = f"[{args.host}]" if is_ipv6 else args.host
        print(f"Serving {args.run} at http://{host}:{listener.getsockname()[1]}", flush=True)
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,  # a query string may contain the text
            http="h11",
            h11_max_incomplete_event_size=MAX_REQUEST_SIZE,
        )
        uvicorn.Server(config).run([listener])
