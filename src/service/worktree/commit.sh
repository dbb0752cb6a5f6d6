# Commits what a job left, puts its work on its branch, and packs the objects that are new.
# It runs confined in the job's worktree, and prints a line for each finding.
#
# `known` lists the user's commits, and the arguments after `pack` are the objects that may hold other work.
branch=$1 base=$2 start=$3 has_files=$4 message=$5 known=$6 pack=$7
shift 7
own=refs/heads/$branch elsewhere=refs/stockade/head
newline='
'

# Whether the first argument leads to a commit that neither the user nor the others have.
is_new() {
    commit=$1
    shift
    found=$(git rev-list --ignore-missing --stdin -n 1 "$commit" --not "$@" <"$known")
    [ -n "$found" ]
}

# In a sparse checkout, git would hide a present file's mark, and refuse files outside the patterns.
unsparse_git() {
    git -c core.sparseCheckout=false "$@"
}

# `git add` and `git status` pass over a file that is marked assume-unchanged or skip-worktree.
# An absent file keeps the second mark, or a sparse checkout would count as deleting it.
unmark_files() {
    unsparse_git ls-files -v -z >"$pack.files"
    xargs -0 sh -c 'for entry; do
        case $entry in [hs]" "*) printf "%s\0" "${entry#??}" ;; esac
    done' sh <"$pack.files" >"$pack.marked"
    unsparse_git update-index --no-assume-unchanged -z --stdin <"$pack.marked"
    xargs -0 sh -c 'for entry; do
        case $entry in [Ss]" "*) file=${entry#??} ;; *) continue ;; esac
        if [ -e "$file" ] || [ -L "$file" ]; then printf "%s\0" "$file"; fi
    done' sh <"$pack.files" >"$pack.marked"
    unsparse_git update-index --no-skip-worktree -z --stdin <"$pack.marked"
}

commit_files() {
    [ -z "$(git ls-files --unmerged)" ] || echo conflicts
    # Each line starts with a letter for the file's marks.
    case $newline$(unsparse_git ls-files -v) in *"$newline"[hsS]" "*) unmark_files ;; esac
    unsparse_git add --all --ignore-errors || echo not_added
    if git diff --cached --quiet --ignore-submodules=none; then return; fi
    if ! git var GIT_AUTHOR_IDENT >/dev/null || ! git var GIT_COMMITTER_IDENT >/dev/null; then
        export GIT_AUTHOR_NAME=stockade GIT_AUTHOR_EMAIL=stockade@localhost
        export GIT_COMMITTER_NAME=stockade GIT_COMMITTER_EMAIL=stockade@localhost
    fi
    if ! git commit -q -m "$message" >&2; then
        git commit -q --no-gpg-sign -m "$message" >&2
        echo unsigned
    fi
}

git show-ref -q --verify "$own" || git update-ref "$own" "$start"

# The agent may have left HEAD detached, or on a branch that is not the job's to move.
if [ "$(git symbolic-ref -q HEAD)" != "$own" ]; then
    if head=$(git rev-parse -q --verify HEAD); then git update-ref "$elsewhere" "$head"; fi
    git symbolic-ref HEAD "$elsewhere"
fi
if [ "$has_files" = true ]; then commit_files; fi
if head=$(git rev-parse -q --verify "$elsewhere"); then
    tip=$(git rev-parse "$own")
    if is_new "$head" "$tip" && { [ "$tip" = "$base" ] || git merge-base --is-ancestor "$tip" "$head"; }; then
        git update-ref "$own" "$head"
    fi
    if [ "$has_files" = true ]; then git checkout -q --no-overwrite-ignore "$branch" -- >&2 || true; fi
    set -- "$head" "$@"
fi
git symbolic-ref HEAD "$own"
head=$(git rev-parse "$own")
echo "head $head"

tips=$head
for other; do
    # Without `--remotes`, each tag that the job fetched would count as its work.
    if commit=$(git rev-parse -q --verify "$other^{commit}") && is_new "$commit" $tips --remotes; then
        echo "other $other $commit"
        tips="$tips $commit"
    fi
done
git rev-list --ignore-missing --stdin --objects $tips <"$known" >"$pack.list"
git pack-objects -q --stdout <"$pack.list" >"$pack"

case $(git diff-tree -r --ignore-submodules=none "$start" "$head") in
    *:??????" 160000 "*) echo nested ;;
esac
if [ "$has_files" = true ]; then
    [ -z "$(git status --porcelain --untracked-files=normal --ignore-submodules=none)" ] || echo dirty
    # The index moves to the user's repository, which lacks the objects of resolved conflicts.
    git update-index --clear-resolve-undo
fi
