package acquire

import "time"

// Background runs work, such as a release, on a goroutine of its own, and waits for it for this long at most.
// It returns work's error if that came in time.
func (ls *Lines) Background(patience time.Duration, work func() error) error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	if patience == 0 {
		return nil
	}
	select {
	case err := <-done:
		return err
	case <-time.After(patience):
		return nil
	}
}

// later runs work in the background after d.
func (ls *Lines) later(d time.Duration, work func() error) { time.AfterFunc(d, func() { _ = work() }) }
