//go:build unix

package transcript

import "testing"

func TestAPageThatIsWrongFails(t *testing.T) {
	for text, right := range map[string]bool{
		"$ echo a; echo b >&2\na\nb":           true,
		"$ export A=1\n$ echo $A \\\n  2\n1 2": true,
		"$ seq 10 15\n1...\n...\n15":           true,
		"$ echo 'reel: no'; false\nreel: no":   true,
		"$ echo a\nb":                          false,
		"$ echo a":                             false,
		"$ true\na":                            false,
		"$ seq 3\n1...":                        false,
		"$ false":                              false,
		"$ echo 'reel: no'\nreel: no":          false,
		"$ echo localhost:7650\n...":           false,
		"$ echo reel serve --dir data\n...":    false,
		"$ sleep 60 &\n$ kill %1":              false,
	} {
		sh := shell{t: t, dir: t.TempDir(), logs: t.TempDir(), bound: map[string]string{}}
		var err error
		for _, s := range parse("```console\n" + text + "\n```\n") {
			if err == nil {
				err = sh.run(s)
			}
		}
		if (err == nil) != right {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
