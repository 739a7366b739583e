"""The one object through which the daemon delivers video, stills and live images."""

from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Camera, Frame, Resource
from pdaf_service.media.dispatcher import FrameDispatcher
from pdaf_service.media.frames import ColourImage, Size
from pdaf_service.media.live_images import LiveImageSource, Point
from pdaf_service.media.messages import CaptureRequest, EncodedImage, FrameInfo
from pdaf_service.media.preview import PreviewRenderer
from pdaf_service.media.settings import CaptureSettings, VideoSettings
from pdaf_service.media.stills import FocusControl, StillCapturer
from pdaf_service.media.video import VideoOutput


class MediaService(Resource):
    """The focus loop calls `attach_camera`, `submit_frame`, `reject_requests` and `detach_camera`.

    Any thread may call the request methods. They do not block; they raise `Refusal`, or set it on
    the future. The constructor raises `InputError` if the video file cannot be created.
    """

    def __init__(
        self,
        video: VideoSettings,
        capture: CaptureSettings,
        default_directory: Path,
        focus: FocusControl,
        fps: float,
    ):
        self._camera: Camera | None = None
        with ExitStack() as opened:
            self._video = opened.enter_context(VideoOutput(video, fps)) if video.output else None
            self._dispatcher = FrameDispatcher(self._video)
            self._previews = opened.enter_context(PreviewRenderer(self._dispatcher))
            self._images = opened.enter_context(LiveImageSource(self._dispatcher))
            opened.enter_context(self._dispatcher)  # closed before the executors that it uses
            self._stills = opened.enter_context(
                StillCapturer(capture, default_directory, focus, self._dispatcher)
            )
            self._opened = opened.pop_all()

    def attach_camera(self, camera: Camera, profile: Profile, rotation_degrees: int) -> None:
        """Call after opening `camera`. `rotation_degrees`, clockwise, turns its image upright.

        Raises `DeviceError` if the camera's encoder fails to start.
        """
        self._camera = camera
        self._previews.set_camera(camera.module, profile, rotation_degrees)
        self._images.rotation_degrees = rotation_degrees
        self._stills.set_camera(camera, rotation_degrees)
        if self._video:
            self._video.attach_camera(camera, rotation_degrees)

    def detach_camera(self) -> None:
        """Call before closing the camera. Returns once no frame of it is open."""
        self._dispatcher.wait_until_idle()
        self._camera = None

    @property
    def is_frame_needed(self) -> bool:
        """Whether the next frame's pixels may be read."""
        return self._dispatcher.is_frame_needed

    def submit_frame(self, frame: Frame, info: FrameInfo) -> None:
        """Take ownership of `frame`, after its lens move has been sent, and close it when done.

        This blocks only for a still that switches the sensor's mode, and raises `DeviceError` if
        that switch fails.
        """
        self._dispatcher.submit_frame(frame, info, self._camera)

    def reject_requests(self, reason: str) -> None:
        """Refuse the requests that wait for a frame, because none will come."""
        self._dispatcher.reject_requests(reason)

    def request_preview(self) -> Future[str]:
        """Return the next `Preview` as JSON."""
        return self._previews.request_preview()

    def request_image(self, centre: Point | None = None) -> Future[EncodedImage]:
        """Return the next frame as a reduced JPEG, or its 1:1 crop around `centre`."""
        return self._images.request_image(centre)

    def request_colour_image(self, max_size: Size = (640, 480)) -> Future[ColourImage]:
        """Return the next frame as an upright array within `max_size`."""
        return self._images.request_colour_image(max_size)

    def request_capture(self, request: CaptureRequest) -> Future[tuple[str, ...]]:
        """Capture one still or a bracket, and return the file names."""
        return self._stills.request_capture(request)

    def read_download(self, name: str, offset: int) -> Future[bytes]:
        """Return a chunk of a still captured with `download`; empty at its end."""
        return self._stills.read_download(name, offset)

    @property
    def video_state(self) -> str:
        """`off`, `starting`, `running` or `failed`."""
        return self._video.state if self._video else "off"

    def get_counts(self) -> dict[str, int]:
        """Return the counters by their protocol keys."""
        video = self._video
        return {
            "video_frames": video.written_frame_count if video else 0,
            "video_dropped": video.dropped_frame_count if video else 0,
            "stills": self._stills.still_count,
        }

    def close(self) -> None:
        self._opened.close()
